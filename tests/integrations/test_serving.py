import re
import subprocess
import sys

import openai
from transformers import AutoModelForCausalLM

from checkpoints import save_random_checkpoint
from tiny import make_tiny_tokenizer

MESSAGES = [{"role": "user", "content": "why a river"}]


def test_transformers_serve_answers_the_openai_client(tmp_path):
    save_random_checkpoint(tmp_path, head_bits=8, num_hidden_layers=1, tie_word_embeddings=True)
    tokenizer = make_tiny_tokenizer(chat=True)
    tokenizer.save_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(tmp_path).generate(**prompt, max_new_tokens=8)
    expected = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(tmp_path)]
    command = [*serve, "--device", "cpu", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            client = openai.OpenAI(
                base_url=f"{wait_for_server_url(server)}/v1",
                api_key="unused",
                max_retries=0,
                http_client=openai.DefaultHttpxClient(trust_env=False),  # never through a proxy
            )
            answer = client.chat.completions.create(
                model=str(tmp_path), messages=MESSAGES, max_tokens=8, temperature=0
            )
        finally:
            server.terminate()
    assert expected and answer.choices[0].message.content == expected


def wait_for_server_url(server):
    """Return the URL that `server` logs once it listens on a free port."""
    log = ""
    for line in server.stdout:
        log += line
        if match := re.search(r"running on (http://127\.0\.0\.1:\d+)", line):
            return match[1]
    raise AssertionError(log)
