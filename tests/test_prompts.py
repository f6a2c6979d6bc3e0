"""Messages, typed text, limits, and the forms for engines."""

import base64
import io
import json
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

import mmproj
from mmproj import PromptError
from tests.samples import photo, saved, voice
from tests.stock import DIALECTS, conversations, part, text
from tests.test_audio import written
from tests.tiny import TINY
from tests.vocabulary import IDS

PNG, WAV = saved(photo(40, 60), "PNG"), written(voice(4000), 16_000)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def b64(data):
    return base64.b64encode(data).decode()


def decoded(front, ids):
    return front._writer.vocabulary.tokenizer.decode(list(ids), skip_special_tokens=False)


def same(a, b):
    pairs = zip(a.items, b.items, strict=True)
    return torch.equal(a.input_ids, b.input_ids) and all(x.embedding.tensor.equal(y.embedding.tensor) for x, y in pairs)


def test_every_spelling_of_a_part(front, tmp_path):
    ours, path, url = front("gemma4_unified"), tmp_path / "a photo.png", f"data:image/png;base64,{b64(PNG)}"
    path.write_bytes(PNG)
    embedding, wanted = ours.encode_image(PNG), ours.prepare(user({"type": "image", "image": PNG}, text("Hi")))
    for spelling in (
        *(
            {"type": "image", key: value}
            for key, value in [
                ("path", path),
                ("url", str(path)),
                ("url", path.as_uri()),
                ("url", url),
                ("base64", b64(PNG)),
                ("image", embedding),
            ]
        ),
        {"type": "image", "image": photo(40, 60), "text": None},
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "input_image", "image_url": url},
        embedding,
    ):
        assert same(ours.prepare(user(spelling, "Hi"), files=tmp_path), wanted)
    wanted = ours.prepare(user({"type": "audio", "audio": WAV}))
    assert same(ours.prepare(user({"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}})), wanted)
    assert same(
        ours.prepare(user({"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{b64(WAV)}"}})), wanted
    )


@pytest.mark.parametrize("name", DIALECTS)
def test_typed_markers_are_text(front, name):
    ours = front(name)
    used = decoded(ours, ours.prepare(conversations(name)[0]).input_ids) + "<pad_><bos_><eos_>"
    specials = [token for token in ours._writer.vocabulary.specials if token in used or name == "voxtral"]
    typed, item = " ".join([*specials, "<video>"]), part(TINY[name].modalities[0])
    plain, prompt = (ours.prepare(user(text(words), item, text(words))) for words in ("x", typed))

    def controls(prompt):
        return [token for token in prompt.input_ids.tolist() if decoded(ours, [token]) in specials]

    assert controls(prompt) == controls(plain)
    assert decoded(ours, prompt.input_ids).count(typed) == 2


@given(
    st.lists(st.sampled_from(["<", "<ima", "ge>", "image>", "<image>", "<turn", ">", " ", "<<", "\ufdd0"]), max_size=8)
)
def test_no_marker_forms_across_parts(front, pieces):
    prompt = front("llava-odd").prepare(user(*pieces), add_generation_prompt=False)
    assert [token for token in prompt.input_ids.tolist() if token >= IDS["pad"]] == [
        IDS["bos"],
        IDS["turn"],
        IDS["eos"],
    ]


def test_control_tokens_may_be_let_through_but_never_markers(front):
    ids = front("llava-odd").prepare(user("<turn> <image>"), control_tokens=True).input_ids.tolist()
    assert (ids.count(IDS["turn"]), ids.count(IDS["image"])) == (3, 0)


def test_text_is_never_a_template_and_variables_are_text(front):
    ours = front("llava-odd")
    prompt = ours.prepare(
        [{"role": "user", "content": "{{ 7 * 7 }}"}],
        chat_template="{{ messages[0].content }}{{ tools | tojson }}",
        tools=[{"é": "<image>"}],
    )
    assert (
        decoded(ours, prompt.input_ids[1:]) == '{{ 7 * 7 }}[{"é": "<image>"}]' and IDS["image"] not in prompt.input_ids
    )


def test_a_template_is_sandboxed(front):
    with pytest.raises(PromptError, match="unsafe"):
        front("llava-odd").prepare(user("x"), chat_template="{{ messages.__class__.__mro__ }}")


@given(st.text(st.sampled_from("the isé \n1.[]😀"), max_size=40))
def test_tekken_gives_mistrals_own_ids(front, tiny, words):
    ours = front("voxtral").prepare([{"role": "user", "content": words}]).input_ids.tolist()
    assert ours == [1, 3, *Tekkenizer.from_file(tiny("voxtral") / "tekken.json").encode(words, False, False), 4]


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma4_unified-odd", "qwen2_audio"])
@pytest.mark.parametrize("drop", ["start", "end"])
def test_a_limit_never_cuts_through_an_item(front, name, drop):
    whole = front(name).prepare(conversations(name)[0])
    assert not whole.token_types[
        [at for at in range(len(whole)) if all(at not in item.span for item in whole.items)]
    ].any()
    edges = {edge + step for item in whole.items for edge in (item.span.start, item.span.stop) for step in (-1, 0, 1)}
    for limit in {*edges, *(len(whole) - edge for edge in edges), 1, len(whole)}:
        cut = whole.truncated(limit, drop)
        kept = whole.input_ids[: len(cut)] if drop == "end" else whole.input_ids[len(whole) - len(cut) :]
        assert len(cut) <= limit and torch.equal(cut.input_ids, kept)
        assert torch.equal(cut.token_types > 0, torch.isin(cut.input_ids, torch.tensor(list(cut.lm.tokens.values()))))
        assert (cut.input_ids == IDS["boi"]).sum() == (cut.input_ids == IDS["eoi"]).sum() or name == "smolvlm"
        assert (cut.input_ids == IDS["boa"]).sum() == (cut.input_ids == IDS["eoa"]).sum()


def test_nothing_is_cut_unless_the_caller_says_where(front):
    messages = user("Look:", part("image"), "What?")
    with pytest.raises(PromptError, match=r"over 20; pass truncate="):
        front("llava-odd").prepare(messages, max_length=20)
    assert front("llava-odd").prepare(messages, max_length=20, truncate="end").items == ()


def test_an_embedding_of_other_weights_is_refused(tiny, front, tmp_path):
    def with_changed(key):
        folder = shutil.copytree(tiny("llava-odd"), tmp_path / key)
        tensors = load_file(tiny("llava-odd") / "model.safetensors")
        tensors[next(name for name in sorted(tensors) if key in name)].view(-1)[-1] += 1e-3
        save_file(tensors, folder / "model.safetensors")
        return mmproj.load(folder, device="cpu").encode_image(PNG)

    assert (
        front("llava-odd")
        .prepare(user(with_changed("lm_head"), front("llava-odd", "bfloat16").encode_image(PNG)))
        .items
    )
    for other in (
        with_changed("projector"),
        front("idefics3").encode_image(PNG),
        mmproj.load(tiny("llava-odd"), features=True).encode_image(PNG),
    ):
        with pytest.raises(PromptError, match="part 0 was made by another model: other weights"):
            front("llava-odd").prepare(user(other))


def test_an_address_is_fetched_only_on_request(front, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    asked = []
    handler = type("Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda self, *args: asked.append(self.path)})
    with HTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        messages = user({"type": "image", "url": f"http://127.0.0.1:{server.server_port}/a.png"})
        with pytest.raises(PromptError, match="only with fetch=True"):
            front("llava-odd").prepare(messages)
        assert asked == []
        assert same(
            front("llava-odd").prepare(messages, fetch=True),
            front("llava-odd").prepare(user({"type": "image", "image": PNG})),
        )
        server.shutdown()


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ("Hello", {}, "messages must be a list"),
        ([{"content": "x"}], {}, "message 0 needs a role"),
        (user({"type": "file"}), {}, "message 0, part 0 must have text, or one of the types"),
        (user({"type": "image"}), {}, "must give its image once"),
        (user({"type": "image", "image": PNG, "max_pixels": 5}), {}, "'max_pixels', which would be ignored"),
        (user("x", {"type": "image", "path": "gone.png"}), {"files": True}, r"message 0, part 1 \(gone.png\): missing"),
        (user({"type": "image", "url": "data:image/png;base64,A"}), {}, "cannot be read"),
        (user({"type": "image", "url": "a.png"}), {}, "files=False forbids"),
        (user(part("audio")), {}, "is audio, and this model takes image"),
        (user(part("image")), {"chat_template": "nothing"}, "places 0 of the messages' 1 image parts"),
        (user("x"), {"chat_template": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
        (user("\ud800"), {}, "lone surrogate"),
    ],
)
def test_bad_messages_name_their_cause(front, messages, options, message):
    with pytest.raises(mmproj.MmprojError, match=message):
        front("llava-odd").prepare(messages, **options)


def test_a_tower_without_an_lm_has_no_prompts(front):
    with pytest.raises(PromptError, match="it has no prompts"):
        front("whisper").prepare(user("x"))


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_the_template_may_be_in_any_of_its_files_as_windows_saves_them(tiny, front, tmp_path, file):
    folder = shutil.copytree(tiny("llava-odd"), tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text() + "\n{% generation %}\n{% endgeneration %}"
    (folder / "chat_template.jinja").unlink()
    others = json.loads((folder / file).read_bytes()) if (folder / file).exists() else {}
    content = template if file.endswith("jinja") else json.dumps(others | {"chat_template": template}, indent=1)
    (folder / file).write_text(content, "utf-8-sig", newline="\r\n")
    assert same(mmproj.load_prompter(folder).prepare(user("x")), front("llava-odd").prepare(user("x")))


def test_splicing_into_a_pipelines_own_ids(front):
    ours = front("llava-odd")
    first, second = ours.encode_image([PNG, photo(9, 9)])
    ids = torch.tensor([[1, *[IDS["image"]] * 25, 2], [*[IDS["image"]] * 25, 3, 4]])
    spliced = ours.splice(ids, text := torch.ones(2, 27, 48), [first, second])
    assert spliced[0, 1:26].equal(first.tensor) and spliced[1, :25].equal(second.tensor)
    assert spliced[ids != IDS["image"]].eq(1).all() and text.eq(1).all()
    with pytest.raises(PromptError, match=r"hold 50 of placeholder \d+, for items of \[25\] rows"):
        ours.splice(ids, text, [first])
    with pytest.raises(PromptError, match="over two rows"):
        ours.splice(ids.reshape(3, 18), text.reshape(3, 18, 48), [first, second])


def test_the_callers_default_device_changes_nothing(tiny, front, lm):
    def results(ours):
        prompt = ours.prepare(user(PNG, "Hi"))
        return *prompt.embedded()[:3], prompt.for_transformers(model)["image_grid_thw"], prompt.unexpanded

    model = lm("qwen2_vl")
    with torch.device("meta"):  # as a GPU would be, but that any use of it fails
        found = results(mmproj.load(tiny("qwen2_vl"), device="cpu"))
    assert all(map(torch.equal, found, results(front("qwen2_vl"))))


def test_labels_may_cover_the_answers_alone(front):
    ours = front("qwen3_vl")
    messages = [*conversations("qwen3_vl")[0], {"role": "assistant", "content": "Both."}]
    (prompt,) = ours.collator(answers_only=True)([messages]).prompts
    assert decoded(ours, prompt.input_ids[prompt.answers]) == "It is the first.<eos_>\nBoth.<eos_>\n"


def test_a_collator_works_in_workers_without_the_tower(front):
    ours = front("qwen3_vl")
    rows = [user(ours.encode_image(PNG), f"Row {number}") for number in range(4)]
    collator = pickle.loads(pickle.dumps(ours.collator()))
    assert type(collator.prompter) is mmproj.Prompter
    prompts = [prompt for batch in DataLoader(rows, 2, num_workers=1, collate_fn=collator) for prompt in batch.prompts]
    assert all(
        same(prompt, ours.prepare(row, add_generation_prompt=False)) for prompt, row in zip(prompts, rows, strict=True)
    )


def test_vllms_offline_input(front):
    prompt = front("qwen3_vl").prepare(conversations("qwen3_vl")[0])
    payload, images = prompt.for_vllm(), [item.embedding for item in prompt.items if item.embedding.modality == "image"]
    assert [payload["prompt_token_ids"].count(IDS[kind]) for kind in ("image", "video")] == [2, 2]
    data = payload["multi_modal_data"]
    assert data["image"]["image_grid_thw"].tolist() == [[1, 4, 12], [1, 8, 12]]
    assert data["image"]["image_embeds"][: len(images[0])].equal(torch.cat([images[0].tensor, *images[0].deepstack], 1))
    assert data["video"]["timestamps"][0].tolist() == pytest.approx([0.2, 1.4, 2.4, 3.2])
    with pytest.raises(PromptError, match="was cut"):
        prompt.truncated(len(prompt) - 1).for_vllm()

    timed = front("qwen2_5_vl").prepare(user(part("video"))).for_vllm()["multi_modal_data"]["video"]
    assert timed["second_per_grid_ts"].tolist() == pytest.approx([1.2])  # 6 frames in 3.6 s
    assert [
        rows.shape for rows in front("llava-odd").prepare(user(part("image"))).for_vllm()["multi_modal_data"]["image"]
    ] == [(25, 48)]
    prompt = front("smolvlm").prepare(user(part("image")))
    mixed = prompt.for_vllm()
    assert mixed["prompt_embeds"][~torch.tensor(mixed["prompt_is_token_ids"])].equal(prompt.items[0].embedding.tensor)


def test_vllms_chat_parts(front):
    embedding = front("qwen2_vl").encode_image(PNG)
    ((image, words),) = (
        m["content"] for m in json.loads(json.dumps(front("qwen2_vl").for_vllm_chat(user(embedding, "Hi"))))
    )
    fields = {key: torch.load(io.BytesIO(base64.b64decode(value))) for key, value in image["image_embeds"].items()}
    assert (image["type"], words, fields["image_grid_thw"].tolist()) == ("image_embeds", text("Hi"), [1, 4, 6])
    assert fields["image_embeds"].equal(embedding.tensor)


def test_sglangs_precomputed_form(front):
    prompt = front("qwen2_5_vl").prepare(user(part("image"), part("image")))
    (data,) = prompt.for_sglang()["image_data"]
    assert prompt.for_sglang()["input_ids"] == prompt.input_ids.tolist()
    assert (data["format"], data["feature"].shape) == ("precomputed_embedding", (28, 48))
    prompt = front("smolvlm").prepare(user(part("image")))
    assert torch.tensor(prompt.for_sglang()["input_embeds"]).equal(prompt.embedded().inputs_embeds)
    with pytest.raises(PromptError, match="not known to take precomputed video"):
        front("smolvlm").prepare(user(part("video"))).for_sglang()


@pytest.mark.parametrize(
    ("name", "hand_over"),
    [
        *(
            (name, lambda front, messages: front.prepare(messages).for_vllm())
            for name in ("gemma3-odd", "gemma4", "gemma4_unified")
        ),
        *((name, lambda front, messages: front.for_vllm_chat(messages)) for name in ("gemma4", "smolvlm")),
        *(
            (name, lambda front, messages: front.prepare(messages).for_sglang())
            for name in ("gemma3-odd", "qwen3_vl", "llava-odd")
        ),
    ],
)
def test_what_an_engine_would_get_wrong_is_refused(front, name, hand_over):
    with pytest.raises(PromptError, match=r"(vLLM|SGLang).*(takes no|not known to take)"):
        hand_over(front(name), user(part("image")))
