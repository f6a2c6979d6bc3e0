"""The job on a real local Ray."""

import os
import signal
import threading
import time

import pytest

import mmproj
from tests.datasets import assert_holds, write_pictures


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    # Even with usage statistics off, Ray asks clouds' metadata servers where it is, unless this file says.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    settings = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was kept to loopback"
        ray.init("local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=200 << 20)
        yield ray
        ray.shutdown()


@pytest.mark.slow
def test_two_workers_one_killed_in_mid_job(ray, tiny, front, tmp_path, monkeypatch):
    monkeypatch.setattr("mmproj.jobs.cluster.TASK_INPUTS", 20)
    monkeypatch.setattr(ray.data.DataContext.get_current(), "wait_for_min_actors_s", 120)
    pictures, out, killed = write_pictures(tmp_path / "in", 800), tmp_path / "out", []
    (tmp_path / "in/bad.png").write_bytes(b"")

    def workers():
        actors = ray._private.state.actors().values()
        return [
            actor["Pid"] for actor in actors if "MapWorker" in actor["ActorClassName"] and actor["State"] == "ALIVE"
        ]

    def kill_one():
        while len(list(out.glob("shards/*.safetensors"))) < 3:
            time.sleep(0.01)
        killed.extend([len(alive := workers()), len(list(out.glob("shards/*.safetensors")))])
        os.kill(alive[0], signal.SIGKILL)

    threading.Thread(target=kill_one, daemon=True).start()
    summary = mmproj.embed(tiny("llava-odd"), tmp_path / "in", out, ray_workers=2)
    assert killed[0] == 2 and killed[1] < 35
    assert (summary.encoded, summary.failed, len(list(out.glob("shards/*.safetensors")))) == (800, 1, 41)
    assert_holds(out, front("llava-odd"), pictures)
    assert mmproj.embed(front("llava-odd"), tmp_path / "in", out).unchanged == 800


def test_a_workers_refusal_reaches_the_caller(ray, tiny, tmp_path):
    with pytest.raises(mmproj.ConfigError, match="no option 'colour'"):
        mmproj.embed(tiny("llava-odd"), [], tmp_path, ray_workers=2, colour="red")
