"""Every tensor and file of a source is quantized, copied, or reported; otherwise the source is refused."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoints import TOKENS, compute_logits, edit_config, edit_tensors, make_fast_config
from local_hub import COMMIT, READ_TOKEN, local_hub
from matrices import compute_relative_error
from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq import CosVQQuantizer
from transformers_cosvq.cli import main
from transformers_cosvq.integrations.peft import find_adapter, load_merged_model
from transformers_cosvq.modeling.source import clear_mtp_layers
from transformers_cosvq.pipeline import quantize as pipeline
from transformers_cosvq.publishing.hub import list_checkpoint_files

load = AutoModelForCausalLM.from_pretrained
FLAGS = "--output out --bits 4 --effort fast --dataset text.txt --num-samples 4 --seq-len 32 --device cpu"
CODE = {
    "modeling_pond.py": "from .layers import Base\n\nclass PondForCausalLM(Base):\n    pass\n",
    "layers.py": "from transformers import LlamaForCausalLM as Base\n",
}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("\n\n".join(make_tiny_texts()))
    return save_tiny_model(Path("source"), num_hidden_layers=1)


@pytest.fixture
def quantize(capsys):
    def run(name, *flags):
        capsys.readouterr()
        status, output = main(["quantize", name, *FLAGS.split(), *flags]), capsys.readouterr()
        assert status == 0, output.err
        return output.out

    return run


@pytest.fixture
def get_refusal(capsys, monkeypatch):
    monkeypatch.setattr(pipeline, "quantize_model", lambda *_: pytest.fail("quantization started"))

    def run(name, *flags):
        assert main(["quantize", name, *FLAGS.split(), *flags]) == 1
        assert not Path("out").exists()
        return capsys.readouterr().err.splitlines()[-1]

    return run


def save_adapter(directory, **options):
    config = LoraConfig(
        **{"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 16} | options
    )
    torch.manual_seed(0)
    model = get_peft_model(load("source"), config)
    model.save_pretrained(directory, save_embedding_layers=False)
    return model.eval()


@pytest.mark.parametrize(
    ("class_name", "model_type"),
    [("LlamaForSequenceClassification", "llama"), ("BertForMaskedLM", "bert"), ("LlamaModel", "llama")],
)
def test_the_command_keeps_the_class_and_its_head(quantize, class_name, model_type):
    model_class = getattr(transformers, class_name)
    config = make_tiny_model(
        model_type, num_hidden_layers=1, pad_token_id=256, tie_word_embeddings=True
    ).config
    original = model_class(config).eval()
    original.save_pretrained("source")
    assert "Dropped" not in quantize("source")
    saved, report = model_class.from_pretrained("out", output_loading_info=True)
    assert json.loads(Path("out/config.json").read_text())["architectures"] == [class_name]
    assert not report["missing_keys"]
    assert compute_relative_error(saved(TOKENS)[0], original(TOKENS)[0]) < 0.3


@pytest.mark.parametrize(
    ("architecture", "flags", "message"),
    [
        ("LlamaForRewardModel", [], "'LlamaForRewardModel' is not a class of transformers"),
        ("LlamaForSequenceClassification", [], "no usable tensor score.weight"),
        ("LlamaForSequenceClassification", ["--prompt", "why"], "--prompt needs a model that generates"),
    ],
)
def test_a_class_that_does_not_match_the_checkpoint_is_refused(
    source, get_refusal, architecture, flags, message
):
    with edit_config(source) as config:
        config["architectures"] = [architecture]
    assert message in get_refusal("source", *flags)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_weights_that_need_scales_are_refused_by_every_interface(source, get_refusal, dtype):
    with edit_tensors(source) as tensors:
        name = "model.layers.0.mlp.up_proj.weight"
        tensors |= {name: (100 * tensors[name]).to(dtype), f"{name}_scale": torch.tensor(0.01)}
    message = f"already quantized ({name} is {dtype})"
    assert message in get_refusal("source")
    with pytest.raises(ValueError, match="already quantized"):
        load(source, quantization_config=make_fast_config())
    if dtype.is_floating_point:  # transformers itself loads these, without their scales
        with pytest.raises(ValueError, match="already quantized"):
            CosVQQuantizer(dataset="text.txt").quantize_model(load(source))


def test_dropped_tensors_are_reported_and_removed_from_the_config(source, quantize, capsys):
    with edit_tensors(source) as tensors:
        tensors |= {f"mtp.layers.{index}.fc.weight": torch.ones(50, 10) for index in range(2)}
    with edit_config(source) as config:
        config["num_nextn_predict_layers"] = 2
    line = "Dropped      mtp.layers.*.fc.weight (x2): 4.0 kB that the model class does not load"
    assert line in quantize("source")
    assert main(["inspect", "out"]) == 0 and line in capsys.readouterr().out
    assert json.loads(Path("out/config.json").read_text())["num_nextn_predict_layers"] == 0


def test_a_native_config_reloads_without_its_mtp_layers():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("glm4_moe", num_hidden_layers=1))
    model.config.num_nextn_predict_layers = 1
    clear_mtp_layers(model)
    model.config.save_pretrained("config")
    assert AutoConfig.from_pretrained("config").num_nextn_predict_layers == 0


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_code_and_terms_are_copied_and_other_files_are_named(source, quantize, tmp_path, is_on_hub):
    copied = CODE | {"LICENSE": "terms", "NOTICE.txt": "notice", "USE_POLICY.md": "policy"}
    (source / "onnx").mkdir()
    for name, text in (copied | dict.fromkeys(["train.py", "notice to tenants.txt", "onnx/a"], "")).items():
        (source / name).write_text(text)
    with edit_config(source) as config:
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_pond.PondForCausalLM"}
    with local_hub(tmp_path / "hub") as hub:
        hub.add_repo("acme/pond", "model", directory=source.absolute())
        summary = quantize("acme/pond" if is_on_hub else "source")
    assert "Not copied   notice to tenants.txt, onnx/, train.py\n" in summary
    load("out").save_pretrained("again")
    for directory in map(Path, ("out", "again")):
        assert {name: (directory / name).read_text() for name in copied} == copied
        assert copied.keys() <= set(list_checkpoint_files(directory))
        assert not any(b"tenants" in path.read_bytes() for path in directory.iterdir())


def test_a_file_that_fails_to_download_stops_the_run(source, tmp_path, get_refusal):
    with local_hub(tmp_path / "hub") as hub:
        hub.add_repo("acme/base", "model", directory=source.absolute())
        load("acme/base"), transformers.AutoTokenizer.from_pretrained("acme/base")
        (source / "LICENSE").write_text("terms")
        hub.file_status = 403
        assert "cannot download LICENSE" in get_refusal("acme/base")


def test_the_token_argument_reaches_the_tokenizer_the_licence_and_the_card(source, tmp_path):
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "LICENSE").write_text("terms")
    with local_hub(tmp_path / "hub") as hub:
        hub.add_repo("me/base", "model", directory=source.absolute())
        hub.private.add("me/base")
        model = load("me/base", token=READ_TOKEN, quantization_config=make_fast_config())
    model.save_pretrained("out")
    assert model.config.quantization_config.base_model == {
        "id": "me/base",
        "revision": COMMIT,
        "license": "mit",
    }
    assert Path("out/LICENSE").exists() and Path("out/tokenizer.json").exists()


@pytest.mark.parametrize("directory", ["adapter", "source"], ids=["alone", "beside its base"])
def test_an_adapter_is_merged_first(source, quantize, directory):
    (source / "LICENSE").write_text("base terms")
    untuned, tuned = compute_logits(load(source)), compute_logits(save_adapter(directory))
    assert "Not copied" not in quantize(directory)
    assert (
        compute_relative_error(compute_logits(load("out")), tuned)
        < 0.25
        < compute_relative_error(untuned, tuned) / 2
    )
    assert Path("out/LICENSE").exists() and not list(Path("out").glob("adapter*"))

    settings = {"effort": "fast", "dataset": "text.txt", "num_samples": 4, "seq_len": 32, "device": "cpu"}
    CosVQQuantizer.from_pretrained(directory, bits=4, **settings).quantize("optimum")
    torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in ("out", "optimum")))


@pytest.mark.parametrize(
    ("auto_class", "load_options", "lora_options", "vocab_size"),
    [
        ("AutoModelForSequenceClassification", {"num_labels": 3}, {"task_type": "SEQ_CLS"}, 257),
        ("AutoModel", {}, {"task_type": "FEATURE_EXTRACTION"}, 257),
        ("AutoModelForCausalLM", {}, {"target_modules": ["embed_tokens"]}, 257),
        ("AutoModelForCausalLM", {}, {"target_modules": ["lm_head"]}, 257),
        ("AutoModelForCausalLM", {}, {}, 320),
    ],
)
@torch.no_grad()
def test_a_merge_has_the_adapters_head_vocabulary_and_outputs(
    auto_class, load_options, lora_options, vocab_size
):
    save_tiny_model("source", num_hidden_layers=1, tie_word_embeddings=True, pad_token_id=256)
    base = getattr(transformers, auto_class).from_pretrained("source", **load_options)
    base.resize_token_embeddings(vocab_size)
    options = {"target_modules": ["q_proj"], "init_lora_weights": False} | lora_options
    tuned = get_peft_model(base, LoraConfig(**options)).eval()
    tuned.save_pretrained("adapter")
    transformers.GenerationConfig(eos_token_id=7).save_pretrained("adapter")
    merged = load_merged_model(find_adapter("adapter"))
    merged.save_pretrained("merged")
    reloaded = getattr(transformers, auto_class).from_pretrained("merged")
    assert compute_relative_error(reloaded(TOKENS)[0], tuned(TOKENS)[0]) < 1e-4
    assert not merged.can_generate() or merged.generation_config.eos_token_id == 7


def test_a_missing_tensor_is_refused_under_an_adapter_and_by_optimum(source, get_refusal):
    save_adapter("adapter")
    with edit_tensors(source) as tensors:
        del tensors["model.layers.0.mlp.up_proj.weight"]
    assert "no usable tensor" in get_refusal("adapter")
    with pytest.raises(ValueError, match="no usable tensor"):
        CosVQQuantizer.from_pretrained("source")


def test_a_model_from_another_cache_is_accounted_for(source, tmp_path):
    (source / "LICENSE").write_text("terms")
    (source / "model-mtp.safetensors").write_text("")
    with edit_tensors(source) as tensors:
        tensors["mtp.weight"] = torch.ones(2, 2)
    with local_hub(tmp_path / "hub") as hub:
        hub.add_repo("acme/base", "model", directory=source.absolute())
        quantizer = CosVQQuantizer(effort="fast", dataset="text.txt", num_samples=4, seq_len=32)
        model = quantizer.quantize_model(load("acme/base", cache_dir="cache"), make_tiny_tokenizer())
    quantizer.save(model, "out")
    assert model.config.quantization_config.dropped_tensors == {"mtp.weight": 16}
    assert model.hf_quantizer.dropped_files == ["model-mtp.safetensors"] and Path("out/LICENSE").exists()


@pytest.mark.parametrize("is_modified", [False, True])
def test_the_card_names_the_hub_model_only_if_its_weights_are_unchanged(source, tmp_path, is_modified):
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    with local_hub(tmp_path / "hub") as hub:
        hub.add_repo("acme/base", "model", directory=source.absolute())
        model = load("acme/base", dtype=torch.bfloat16)
        model.model.layers[0].self_attn.v_proj.weight.data += 0.01 * is_modified
        CosVQQuantizer(effort="fast", dataset="text.txt", num_samples=4, seq_len=32).quantize_model(model)
    origin = model.config.quantization_config.base_model
    assert (origin.get("id"), origin["license"]) == (None if is_modified else "acme/base", "mit")


def test_the_command_refuses_a_conflicting_output_before_quantizing(source, quantize, monkeypatch, capsys):
    quantize("source")
    Path("out/chat_template.jinja").write_text("mine")
    make_tiny_tokenizer(chat=True).save_pretrained(source)
    monkeypatch.setattr(pipeline, "quantize_model", lambda *_: pytest.fail("quantization started"))
    assert main(["quantize", "source", *FLAGS.split(), "--overwrite"]) == 1
    assert "holds chat_template.jinja" in capsys.readouterr().err


def test_from_pretrained_refuses_an_adapter_before_quantizing(get_refusal):
    save_adapter("adapter")
    with pytest.raises(ValueError, match="adapter holds an adapter"):
        load("adapter", quantization_config=make_fast_config())


def test_an_adapter_that_does_not_merge_exactly_is_refused(get_refusal):
    get_peft_model(
        load("source"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ).save_pretrained("prompt")
    assert "cannot merge the adapter" in get_refusal("prompt")

    save_adapter("renamed")
    tensors = load_file("renamed/adapter_model.safetensors")
    renamed = {name.replace("layers", "blocks"): tensor.clone() for name, tensor in tensors.items()}
    transformers.modeling_utils.safe_save_file(renamed, "renamed/adapter_model.safetensors")
    assert "cannot merge the adapter" in get_refusal("renamed")
