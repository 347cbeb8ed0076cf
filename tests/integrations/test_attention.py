import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import TOKENS, save_random_checkpoint


@pytest.mark.parametrize(
    ("model_type", "options"), [("llama", {}), ("gemma3_text", {"head_dim": 16, "sliding_window": 64})]
)
@torch.no_grad()
def test_grouped_queries_give_the_same_logits_and_only_in_quantized_models(
    tmp_path, monkeypatch, model_type, options
):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 1}
    save_random_checkpoint(tmp_path, model_type, **heads | options)
    model, shapes = AutoModelForCausalLM.from_pretrained(tmp_path), []
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def record_shape(query, *arguments, **options):
        shapes.append(query.shape[1:3])
        return sdpa(query, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_shape)

    def decode_last_token():
        return model(TOKENS[:, -1:], past_key_values=model(TOKENS[:, :-1]).past_key_values).logits

    torch.testing.assert_close(decode_last_token(), model(TOKENS).logits[:, -1:], atol=1e-3, rtol=0)
    assert shapes == [(8, 11), (2, 4), (8, 12)]
    model.dequantize()
    decode_last_token()
    assert shapes[-1] == (8, 1)
