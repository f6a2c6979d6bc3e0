"""What goes to vLLM's connector. `./run engines` has the engine itself at the other end."""

import copy
import json
from dataclasses import replace

import pytest
from peft import LoraConfig, get_peft_model

import mmproj
from mmproj import cli
from mmproj.serving.vllm.parcels import packed, unpacked
from mmproj.serving.vllm.requests import request_for
from tests.datasets import SMALL
from tests.samples import photo
from tests.servers import free_port
from tests.stock import conversations


def test_each_items_place_holds_its_rows(front):
    prompt = front("qwen3_vl").prepare(conversations("qwen3_vl")[0])
    request = json.loads(json.dumps(request_for(prompt)))
    for modality, places in request["features"]["mm_placeholders"].items():
        items = [item for item in prompt.items if item.embedding.modality == modality]
        for item, place, key in zip(items, places, request["features"]["mm_hashes"][modality], strict=True):
            marks = enumerate(place["is_embed"] or [True] * place["length"], place["offset"])
            assert [at for at, is_row in marks if is_row] == list(item.positions)
            arrived = unpacked(key, request["ec_transfer_params"]["mmproj"][key], [])
            assert arrived.side_by_side.equal(item.embedding.side_by_side) and arrived.layout == item.embedding.layout


def test_a_key_covers_the_rows_the_model_and_the_settings(front):
    embedding = front(SMALL).encode_image(photo(30, 40))
    others = embedding.map(lambda rows: -rows), replace(embedding, fingerprint="x"), replace(embedding, settings={})
    (key, _), *rest = map(packed, (embedding, *others))
    assert packed(front(SMALL).encode_image(photo(30, 40)))[0] == key
    for _, parcel in rest:
        with pytest.raises(mmproj.StoreError, match="does not match its key"):
            unpacked(key, parcel, [])


def test_an_outline_goes_by_address_and_to_no_other_engine(front, lm, filled, out):
    store = mmproj.open_store(out)
    key, parcel = packed(outline := store.outline(name := next(iter(store))))
    assert len(json.dumps(parcel)) < 100 and unpacked(key, parcel, [store]).tensor.equal(store[name].tensor)
    with pytest.raises(mmproj.StoreError, match="none of this engine's stores"):
        unpacked(key, parcel, [])
    prompt = front(SMALL).prepare([{"role": "user", "content": [outline]}])
    for hand_over in (prompt.for_vllm, prompt.for_sglang, prompt.embedded, lambda: prompt.for_transformers(lm(SMALL))):
        with pytest.raises(mmproj.PromptError, match="an outline has no rows"):
            hand_over()


def test_the_settings_turn_every_tower_off(tiny, filled, out, capsys):
    assert cli.main(["vllm", str(tiny(SMALL)), "--store", str(out)]) == 0
    settings = json.loads(capsys.readouterr().out)
    assert settings.items() >= mmproj.vllm_settings(tiny(SMALL), store=out).items()
    assert settings["limit_mm_per_prompt"] == {"image": 0, "video": 0, "audio": 0}
    with pytest.raises(mmproj.ConfigError, match="feeds no LM"):
        mmproj.vllm_settings(tiny("whisper"))
    with pytest.raises(mmproj.PromptError, match="does not take 'max_new_tokens'"):
        mmproj.generate("http://127.0.0.1:1", [], max_new_tokens=3)


def test_what_vllm_would_get_wrong_is_refused_before_it_is_sent(front):
    with pytest.raises(mmproj.PromptError, match=r"vLLM.*use for_transformers"):
        request_for(front("paligemma").prepare(conversations("paligemma")[1]))


def test_a_refused_prompt_takes_its_own_place_among_the_answers(front):
    prompt = front("paligemma").prepare(conversations("paligemma")[1])
    outcomes = mmproj.generate(f"http://127.0.0.1:{free_port()}", [prompt, "words"], return_exceptions=True)
    assert [type(each) for each in outcomes] == [mmproj.PromptError] * 2


def test_an_adapter_that_vllm_would_leave_out_is_refused(stock, tmp_path):
    model = get_peft_model(copy.deepcopy(stock(SMALL).model), LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    with pytest.raises(mmproj.ConfigError, match="without its adapter"):
        mmproj.vllm_settings(tmp_path)
