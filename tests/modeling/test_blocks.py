import sys

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from quantization_runs import CPU, run_pipeline
from tiny import make_tiny_model, save_tiny_model
from transformers_cosvq.integrations.transformers.placement import map_offloaded
from transformers_cosvq.modeling.blocks import Decoder


def test_a_model_that_rewrites_its_weights_is_refused():
    with pytest.raises(ValueError, match="rewrites its weights"):
        run_pipeline(make_tiny_model("rwkv", rescale_every=1))


def test_blocks_that_do_not_form_a_chain_are_refused():
    model = make_tiny_model()
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output * 2)
    with pytest.raises(ValueError, match="cannot quantize LlamaForCausalLM: it changes the hidden states"):
        run_pipeline(model)


def test_a_working_copy_shares_the_config_but_not_the_weights():
    model = make_tiny_model()
    block = Decoder(model).copy_block(0, CPU)
    assert block.self_attn.config is model.config
    assert block.mlp.up_proj.weight.data_ptr() != model.model.layers[0].mlp.up_proj.weight.data_ptr()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_the_mapped_head_is_released_once_it_is_converted(tmp_path):
    source = save_tiny_model(tmp_path, dtype=torch.bfloat16, vocab_size=200_000, tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_pretrained(source, device_map={"": "disk"})
    decoder = Decoder(model, mapped_weights=map_offloaded(model))
    head_bytes = model.lm_head.weight.nbytes
    with decoder.use_non_block_copies(CPU):
        mappings = psutil.Process().memory_maps()
    resident_sizes = [mapping.rss for mapping in mappings if mapping.path.startswith(str(source))]
    assert resident_sizes and sum(resident_sizes) < head_bytes / 2
