"""Pictures whose tokens see each other are never cut, and never hold a job up for good."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.multimodal.inputs import Grid, Picture
from jaxllm.scheduler.images import Placeholder, PromptImages
from tests.scheduler.simulation import Simulation, limits

_PICTURES = [Picture(bytes([n]), (Grid(1, size),)) for n, size in enumerate((3, 8, 8))]
_PARTS = st.lists(st.tuples(st.integers(0, 6), st.sampled_from(_PICTURES)), max_size=3)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(_PARTS, st.integers(0, 1), st.booleans()), min_size=1, max_size=7),
    st.sampled_from([(None,), (None, 5), (5,)]),
    st.integers(14, 30),
    st.booleans(),
)
def test_a_step_ends_only_between_pictures(prompts, windows, pages, overlapped):
    sizes = {"token_buckets": (4, 8, 13), "pages_per_group": pages, "max_captured_rows": 16}
    job = Simulation(limits(windows=windows, **sizes), overlapped=overlapped)
    for parts, priority, captures in prompts:
        ids, views = [1], []
        for lead, picture in parts:
            views.append(Placeholder(picture, 0, len(ids) + lead, picture.tokens))
            ids += [0] * lead + [2 + picture.digest[0]] * picture.tokens
        images = PromptImages(tuple(views), two_way=True) if views else None
        job.add(ids, 4, priority=priority, images=images, captures=((0, 1), (1, 1)) * captures)
    for _ in range(400):
        step = job.step()
        for run, seq in step.pictured.items() if step else ():
            stop = step.span_of(run)[1]
            assert not any(each.start < stop < each.stop for each in seq.images.placeholders)
        if not job.live:
            break
    assert not job.live
    job.drain()


def test_later_requests_do_not_keep_a_picture_waiting():
    job = Simulation(limits(token_buckets=(4, 8), pages_per_group=30))
    job.add([1, 1], 6)
    job.step()
    images = PromptImages((Placeholder(_PICTURES[1], 0, 2, 8),), two_way=True)
    seq = job.add([0, 0, *[3] * 8, 1], 1, images=images)
    for n in range(20):
        if not n % 3:
            job.add([1, n], 6)
        job.step()
    assert seq.finish_reason


def test_rotary_positions_follow_a_pictures_rows_and_columns():
    images = PromptImages((Placeholder(Picture(b"", (Grid(2, 3),)), 0, 2, 3),))
    expected = [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6],
    ]
    parts = [images.rope_shifts(*chunk) for chunk in ((0, 4), (4, 9), (9, 10))]
    assert (np.concatenate(parts, axis=1) + np.arange(10)).tolist() == expected
