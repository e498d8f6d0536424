import errno
import os

import numpy as np
import pytest
import torch

from ltood.features.cache import FeatureCache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path / "cache"))
    return FeatureCache("model")


def outputs_of(keys):
    return {"features": torch.tensor([[key, -key] for key in keys], dtype=torch.float32)}


def keep(cache, *keys):
    cache.write(np.array(keys), outputs_of(keys))


def found(cache, *keys):
    """Return the places of the keys that the cache has, once their outputs are checked."""
    places, outputs = cache.read(np.array(keys))
    if len(places):
        torch.testing.assert_close(outputs, outputs_of([keys[place] for place in places]))
    return sorted(places.tolist())


def test_each_place_gets_its_own_outputs_once(cache):
    keep(cache, 1, 2, 2, 3)
    keep(cache, 3, 4)
    keep(cache, 7)
    assert found(cache, 4, 9, 2, 3, 2) == [0, 2, 3, 4]
    assert len(os.listdir(cache.folder)) == 3


def test_damage_to_any_byte_is_found_and_the_file_goes(cache):
    keep(cache, 2, 3)
    [file] = cache.folder.iterdir()
    whole = file.read_bytes()
    keep(cache, 8)
    flips = [(i, bit) for i in range(len(whole)) for bit in (1, 0x1C, 0x80)]
    flipped = [whole[:i] + bytes([whole[i] ^ bit]) + whole[i + 1 :] for i, bit in flips]
    for damaged in [*flipped, *(whole[:length] for length in range(len(whole))), whole + b"\0"]:
        file.write_bytes(damaged)
        assert found(cache, 2, 8) == [1] and not file.exists()


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_cache_that_cannot_be_written_is_still_read(cache, monkeypatch, capsys, fault):
    def fail(*args, **options):
        raise OSError(fault, os.strerror(fault))

    keep(cache, 1)
    (cache.folder / "damaged.safetensors").write_text("damaged")
    with monkeypatch.context() as patch:
        for name in ("fsync", "unlink"):
            patch.setattr(os, name, fail)
        keep(cache, 2)
        keep(cache, 3)
        assert found(cache, 1, 2, 3) == [0]
    assert capsys.readouterr().err.count(os.strerror(fault)) == 1


@pytest.mark.parametrize("blocked", ["cache", "cache/features/model"])
def test_a_file_in_place_of_the_folder_stays(cache, tmp_path, blocked):
    (tmp_path / blocked).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / blocked).write_text("mine")
    keep(cache, 1)
    assert found(cache, 1) == [] and (tmp_path / blocked).read_text() == "mine"


def test_a_folder_in_place_of_a_file_is_passed_over(cache):
    keep(cache, 1)
    (cache.folder / "0.safetensors").mkdir()
    assert found(cache, 1) == [0]
