import re

from huggingface_hub.utils import httpx

import mmproj
from tests.datasets import SMALL
from tests.manual import examples
from tests.samples import error, photo
from tests.servers import free_port
from tests.test_ray import ray  # noqa: F401


def test_the_service_on_two_replicas_of_ray_serve(ray, tiny, front):  # noqa: F811
    """It is started by the manual's example."""
    from ray import serve

    port, example = free_port(), examples("docs/serving.md")[-1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        exec(example.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(tiny(SMALL))), {})
        pictures, url = [photo(30 + number, 40) for number in range(60)], f"http://127.0.0.1:{port}"
        *results, bad = mmproj.connect(url, "secret").encode_image([*pictures, b"words"], return_exceptions=True)
        assert isinstance(bad, mmproj.MediaError)
        assert all(
            error(a.tensor, b.tensor) < 1e-5 for a, b in zip(results, front(SMALL).encode_image(pictures), strict=True)
        )
        pages = (httpx.get(f"{url}/metrics", headers={"authorization": "Bearer secret"}).text for _ in range(40))
        started = {re.search(r"\nprocess_start_time_seconds .*", page)[0]: page for page in pages}
        assert ["mmproj_batch_items_sum 0.0" in page for page in started.values()] == [False, False]  # both have worked
    finally:
        serve.shutdown()
