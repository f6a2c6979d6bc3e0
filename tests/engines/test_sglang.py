import pytest
import sglang
from sglang.srt.managers.io_struct import GenerateReqInput

import mmproj
from tests.engines.checking import STEPS, assert_agrees, expected
from tests.engines.checkpoints import as_published
from tests.stock import Stock, conversations, part, text

ON_THE_CPU = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "mem_fraction_static": 0.5,
    "max_total_tokens": 8192,
    "disable_radix_cache": True,
    "disable_overlap_schedule": True,
}
GREEDY = {"temperature": 0, "max_new_tokens": STEPS, "ignore_eos": True}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def assert_generates(model, stock, talks, **options):
    front, engine = mmproj.load(model, dtype="float32", **options), sglang.Engine(model_path=str(model), **ON_THE_CPU)
    try:
        for talk in talks:
            fields = front.prepare(talk).for_sglang() | {"return_logprob": True, "top_logprobs_num": 20}
            replies = engine.tokenizer_manager.generate_request(GenerateReqInput(**fields, sampling_params=GREEDY))
            reply = engine.loop.run_until_complete(anext(replies))
            steps = [{token: value for value, token, _ in step} for step in reply["meta_info"]["output_top_logprobs"]]
            assert_agrees(reply["output_ids"], steps, expected(stock, talk))
    finally:
        engine.shutdown()


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3", "smolvlm"])
def test_each_form_that_is_given_generates_as_transformers_does(name, tmp_path):
    talks = [conversations(name)[1], [{"role": "user", "content": [part("image"), text("and"), part("image", 1)]}]]
    assert_generates(tmp_path, as_published(name, tmp_path), talks)


def test_smolvlm_on_real_weights():
    one_tile = {"do_image_splitting": False}
    assert_generates(SMOLVLM, Stock(SMOLVLM, **one_tile), conversations("idefics3")[1:], **one_tile)
