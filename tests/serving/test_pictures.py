"""Each image gets its own answer, however it is handed over."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import ltood
from ltood.data.sources.standard import read_standard
from ltood.run.folder import RunFolder


@pytest.fixture(scope="module")
def predictor(run):
    return ltood.Predictor(run, "energy")


@pytest.fixture(scope="module")
def frames(run):
    """Grey images, uint8 (6, H, W)."""
    test = read_standard("digits", "test", run)
    return np.stack([test.open(i).convert("L") for i in range(6)])


@pytest.fixture(scope="module")
def expected(run):
    """The scores that the run's own evaluation gave those images."""
    scores = RunFolder(run).scores["energy"].test[:6]
    assert np.diff(np.sort(scores)).min() > 2e-4
    return scores


def assert_scores(predictions, expected):
    predictions = list(predictions)
    assert [prediction.error for prediction in predictions] == [None] * len(expected)
    np.testing.assert_allclose([prediction.score for prediction in predictions], expected, atol=1e-4, rtol=0)


def png(frame):
    Image.fromarray(frame).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_every_frame_of_a_file_that_is_then_closed(predictor, frames, expected, tmp_path, suffix):
    first, *others = map(Image.fromarray, frames)
    first.save(file := tmp_path / f"stack.{suffix}", save_all=True, append_images=others)
    with Image.open(file) as stack:
        assert_scores(predictor(frame for frame in ImageSequence.Iterator(stack)), expected)
        later = predictor(ImageSequence.Iterator(stack))
    assert_scores(later, expected)
    assert_scores(predictor(file), expected[:1])  # a path stands for its first picture, as in training


def reused(kind, frames, file):
    """Yield the frames through one and the same piece of memory, or through one file."""
    array, content, image = np.zeros_like(frames[0]), bytearray(), Image.fromarray(frames[0]).copy()
    for frame in frames:
        array[:], content[:] = frame, png(frame)
        image.paste(Image.fromarray(frame))
        file.write_bytes(content)
        with open(file, "rb") as stream, Image.open(file) as unloaded:
            yield {
                "array": array,
                "batch": array[None, None],
                "tensor": torch.from_numpy(array)[None],
                "bytearray": content,
                "image": image,
                "path": file,
                "open file": stream,
                "open image": unloaded,
            }[kind]


@pytest.mark.parametrize("kind", ["array", "batch", "tensor", "bytearray", "image", "path", "open file", "open image"])
def test_what_is_reused_or_closed_afterwards(predictor, frames, expected, tmp_path, kind):
    file = tmp_path / "frame.png"
    assert_scores(predictor(reused(kind, frames, file)), expected)
    calls = [predictor(one) for one in reused(kind, frames, file)]
    assert_scores([prediction for call in calls for prediction in call], expected)
    if kind != "path":  # a list of paths is read as its answers are asked for
        calls = [predictor([one]) for one in reused(kind, frames, file)]
        assert_scores([prediction for call in calls for prediction in call], expected)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_grey_batch_is_never_one_image(predictor, frames, expected, convert):
    for count in (0, 1, 2, 5, 6):
        assert_scores(predictor(convert(frames[:count])), expected[:count])
    for count in (3, 4):
        with pytest.raises(ltood.InputError, match=r"array\[None\] for one image, or array\[:, None\] for a batch"):
            predictor(convert(frames[:count]))
        assert_scores(predictor(convert(frames[:count])[:, None]), expected[:count])
    assert_scores(predictor(convert(frames[[0, 0, 0]])[None]), expected[:1])


def test_a_stream_of_grey_batches_is_refused_at_one_of_three(predictor, frames):
    with pytest.raises(ltood.InputError, match="one colour image or a batch of grey ones"):
        list(predictor(iter([frames[:5], frames[:3]])))


@pytest.mark.parametrize("batch_size", [2, 3, 100])
def test_the_images_before_an_error_in_a_stream_are_answered(predictor, frames, expected, monkeypatch, batch_size):
    def camera():
        yield from frames[:3]
        raise ConnectionError("unplugged")

    monkeypatch.setattr("ltood.serving.predictor.eval_batch_size", lambda *args: batch_size)
    answers = predictor(camera())
    assert_scores([next(answers) for _ in range(3)], expected[:3])
    with pytest.raises(ConnectionError, match="unplugged"):
        next(answers)


def test_what_cannot_be_read_keeps_its_place(predictor, frames, expected, tmp_path):
    (closed := io.BytesIO(png(frames[0]))).close()
    (gone := Image.fromarray(frames[0])).close()
    bad = [closed, gone, io.StringIO("a.png"), None, tmp_path, "a\0b", torch.zeros(8, 8, dtype=torch.bfloat16)]
    first, *middle, last = predictor([frames[0], *bad, frames[1]])
    assert_scores([first, last], expected[:2])
    assert [bool(prediction.error) for prediction in middle] == [True] * len(bad)


def test_an_array_of_paths(predictor, frames, expected, tmp_path):
    for i, frame in enumerate(frames):
        (tmp_path / f"{i}.png").write_bytes(png(frame))
    assert_scores(predictor(np.array(sorted(map(str, tmp_path.iterdir())))), expected)
