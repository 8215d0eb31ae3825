"""Training and held-out datasets, which are synthetic or ship with an installed package."""

import collections
import functools
import re
from pydoc_data.topics import topics

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits, load_sample_image

from benchmarks.learning.networks import Array

Examples = tuple[Array, Array]  # inputs and targets, one example per row


def split_examples(inputs: Array, targets: Array, held_out_count: int) -> tuple[Examples, Examples]:
    order = np.random.default_rng(0).permutation(len(inputs))
    inputs, targets = (
        array[order].astype(np.float32 if array.dtype.kind == "f" else np.intp)
        for array in (inputs, targets)
    )
    training = inputs[held_out_count:], targets[held_out_count:]
    held_out = inputs[:held_out_count], targets[:held_out_count]
    return training, held_out


@functools.cache
def make_smooth_function(shift: float = 0.0) -> tuple[Examples, Examples]:
    """A sum of eight sinusoids, each along a random direction in ten dimensions."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (100_000, 10))
    phases = x @ rng.normal(0, 0.7, (10, 8)) + rng.uniform(0, 2 * np.pi, 8)
    y = np.sin(phases + shift).sum(axis=1)
    return split_examples(x, ((y - y.mean()) / y.std())[:, None], 4000)


@functools.cache
def make_poisson_points() -> tuple[Examples, Examples]:
    """The solution is sin(πx)·sin(2πy) on [−1, 1]². A quarter of the points are on the boundary."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (50_000, 2))
    is_boundary = rng.random(len(points)) < 0.25
    boundary_count = is_boundary.sum()
    points[is_boundary, rng.integers(2, size=boundary_count)] = rng.choice([-1, 1], boundary_count)
    x, y = points.T
    source = -5 * np.pi**2 * np.sin(np.pi * x) * np.sin(2 * np.pi * y)
    return split_examples(points, np.column_stack([source, is_boundary, 0.1 * ~is_boundary]), 2000)


@functools.cache
def load_digit_vectors() -> tuple[Examples, Examples]:
    images, labels = load_digits(return_X_y=True)
    return split_examples(images / 16, labels, 450)


@functools.cache
def load_autoencoder_digits() -> tuple[Examples, Examples]:
    (training, _), (held_out, _) = load_digit_vectors()
    return (training, training), (held_out, held_out)


@functools.cache
def load_photograph() -> tuple[Examples, Examples]:
    """Each pixel's colour, from 32 sines and 32 cosines of its coordinates."""
    image = load_sample_image("china.jpg")[::2, ::2] / 255
    coordinates = np.indices(image.shape[:2]).reshape(2, -1).T / max(image.shape)
    phases = coordinates @ np.random.default_rng(0).normal(0, 40, (2, 32))
    return split_examples(
        np.hstack([np.sin(phases), np.cos(phases)]), image.reshape(-1, 3) - 0.5, 4000
    )


CONTEXT_LENGTH, CHARACTER_COUNT = 32, 96


def _load_manual_text() -> str:
    """Return the text of pydoc's language topics, without duplicate paragraphs."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return " ".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))


@functools.cache
def load_character_sequences() -> tuple[Examples, Examples]:
    """Every tenth segment of the text is held out."""
    text = np.frombuffer(_load_manual_text().encode("ascii", "ignore"), np.uint8) - ord(" ")
    segments = text[: len(text) // 1000 * 1000].reshape(-1, 1000)
    windows = np.lib.stride_tricks.sliding_window_view(segments, CONTEXT_LENGTH + 1, axis=1)
    training = np.delete(windows, np.s_[::10], axis=0).reshape(-1, CONTEXT_LENGTH + 1)
    held_out = windows[::10, ::128].reshape(-1, CONTEXT_LENGTH + 1)
    return (training[:, :-1].copy(), training[:, 1:].copy()), (held_out[:, :-1], held_out[:, 1:])


@functools.cache
def load_short_sequences() -> tuple[Examples, Examples]:
    training, held_out = (
        (text[:, :12].copy(), next_characters[:, :12].copy())
        for text, next_characters in load_character_sequences()
    )
    return training, held_out


WORD_COUNT = 500


@functools.cache
def load_word_pairs() -> tuple[Examples, Examples]:
    """Skip-gram pairs of frequent words within a window of 2, with 3 negative samples each."""
    rng, words = np.random.default_rng(0), re.findall("[a-z]+", _load_manual_text().lower())
    ranks = {
        word: i for i, (word, _) in enumerate(collections.Counter(words).most_common(WORD_COUNT))
    }
    text = np.array([ranks[word] for word in words if word in ranks])
    positive_pairs = np.vstack(
        [np.column_stack([text, np.roll(text, offset)]) for offset in (-2, -1, 1, 2)]
    )
    frequencies = np.bincount(text) ** 0.75  # word2vec's negative sampling distribution
    negative_words = rng.choice(
        WORD_COUNT, 3 * len(positive_pairs), p=frequencies / frequencies.sum()
    )
    negative_pairs = np.column_stack([positive_pairs[:, 0].repeat(3), negative_words])
    labels = np.repeat([1.0, 0.0], [len(positive_pairs), len(negative_pairs)])
    return split_examples(np.vstack([positive_pairs, negative_pairs]), labels, 8000)


USER_COUNT, ITEM_COUNT = 400, 300


@functools.cache
def make_ratings() -> tuple[Examples, Examples]:
    """Samples of a noisy rank-6 matrix, with a skewed distribution of items."""
    rng, count = np.random.default_rng(0), 60_000
    user_factors = rng.normal(0, 0.7, (USER_COUNT, 6))
    item_factors = rng.normal(0, 0.7, (ITEM_COUNT, 6))
    users = rng.integers(USER_COUNT, size=count)
    items = (ITEM_COUNT * rng.random(count) ** 2).astype(int)
    scores = (user_factors[users] * item_factors[items]).sum(axis=1) + rng.normal(0, 0.3, count)
    return split_examples(np.column_stack([users, items]), scores, 4000)


@functools.cache
def load_digit_images() -> tuple[Examples, Examples]:
    training, held_out = (
        (pixels.reshape(-1, 8, 8, 1), labels) for pixels, labels in load_digit_vectors()
    )
    return training, held_out


@functools.cache
def load_large_digits() -> tuple[Examples, Examples]:
    """Each digit, enlarged to 24×24, at eight random offsets in a frame of 28×28."""
    rng, parts = np.random.default_rng(0), []
    for images, labels in load_digit_images():
        enlarged = ndimage.zoom(images[..., 0], (1, 3, 3), order=1).repeat(8, axis=0)
        frames = np.zeros((len(enlarged), 28, 28), np.float32)
        for frame, image in zip(frames, enlarged, strict=True):
            top, left = rng.integers(5, size=2)
            frame[top : top + 24, left : left + 24] = image
        parts.append((frames.reshape(-1, 784), labels.repeat(8)))
    return parts[0], parts[1]


LATENT_SIZE = 8


@functools.cache
def load_vae_digits() -> tuple[Examples, Examples]:
    """Binarized digits. The input includes the latent noise, so the loss is deterministic."""
    rng, parts = np.random.default_rng(0), []
    for (pixels, _), repeat_count in zip(load_digit_vectors(), (50, 4), strict=True):
        pixels = (pixels > 0.5).astype(np.float32).repeat(repeat_count, axis=0)
        noise = rng.standard_normal((len(pixels), LATENT_SIZE), np.float32)
        parts.append((np.hstack([pixels, noise]), pixels))
    return parts[0], parts[1]


@functools.cache
def load_grayscale_image() -> tuple[Examples, Examples]:
    """Each pixel's brightness, from its two coordinates."""
    image = load_sample_image("flower.jpg")[:424, 108:532].mean(axis=2) / 127.5 - 1
    image = image.reshape(106, 4, 106, 4).mean(axis=(1, 3))
    coordinates = np.indices(image.shape).reshape(2, -1).T / 52.5 - 1
    return split_examples(coordinates, image.reshape(-1, 1), 1500)


@functools.cache
def make_ill_conditioned_regression() -> tuple[Examples, Examples]:
    """Forty correlated features of equal importance, with scales from 0.03 to 30."""
    rng, scales = np.random.default_rng(0), np.geomspace(0.03, 30, 40)
    columns = rng.normal(size=(20_000, 40)) + 0.5 * rng.normal(size=(20_000, 1))
    y = columns @ rng.normal(0, 40**-0.5, (40, 1)) + rng.normal(0, 0.1, (20_000, 1))
    return split_examples(columns * scales, y, 4000)
