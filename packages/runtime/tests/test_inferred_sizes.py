"""The sizes that compile_pipeline declares, from the shapes that it has seen."""

from collections import Counter

from tensoracle.runtime import Buckets
from tensoracle.runtime.pytorch.declarations import Declarer, Seen, name_axes


def declare(names, shapes, *, positions=512, **others):
    seen = Seen(names, [name not in ("ids", "mask") for name in names], Counter(shapes), **others)
    return Declarer(seen, name_axes(seen), lambda shapes: shapes[0][1] <= positions).with_room()


def text(*shapes, **others):
    return declare(["ids", "mask"], [(shape, shape) for shape in shapes], **{"weights": 10**8} | others)


def buckets(declaration):
    return [tuple(bounds[0] for bounds in profile.values()) for profile in declaration.profiles[1:]]


def test_one_short_sentence_gets_room_for_usual_batches():
    declared = text((1, 5))
    assert declared.describe() == "batch 1 to 32, length 1 to 128"
    assert declared.pad == {"ids": 0, "mask": 0}
    assert buckets(declared) == [(1, 128), (8, 32), (8, 64), (8, 128), (32, 32), (32, 64), (32, 128)]


def test_a_large_model_gets_finer_buckets_than_a_small_one():
    assert len(buckets(text((32, 100), weights=10**10))) == 9
    assert buckets(text((32, 100), weights=10**6)) == [(1, 128), (8, 128), (32, 128)]


def test_room_ends_with_the_table_of_positions():
    assert text((4, 500), (4, 20)).describe() == "batch 1 to 32, length 1 to 512"
    always_full = text((1, 77), positions=77)
    assert (always_full.shapes[0], always_full.pad) == (["batch", 77], None)


def test_large_outputs_leave_less_room():
    assert text((1, 100), output_elements=100 * 150_000).describe() == "batch 1 to 2, length 1 to 128"


def test_an_image_varies_only_where_it_was_seen_to_or_is_asked_to():
    once = [((2, 3, 64, 64), ())]
    assert declare(["x", "step"], once).shapes == [["batch", 3, 64, 64], []]
    twice = declare(["x", "step"], [*once, ((2, 3, 96, 96), ())])
    assert twice.describe() == "batch 1 to 16, height 32 to 144, width 32 to 144"
    assert (buckets(twice), twice.pad) == ([(2, 64, 64), (2, 96, 96)], None)
    asked = declare(["x", "step"], once, given={"batch": 2, "height": (8, 64, 80)})
    assert asked.shapes == [[2, 3, "height", 64], []]
    assert asked.takes(((2, 3, 80, 64), ()))
    assert not asked.takes(((2, 3, 81, 64), ()))


def test_a_list_of_images_has_no_batch():
    assert declare(["images.0"], [((3, 48, 64),)]).shapes == [[3, 48, 64]]
    assert declare(["images.0"], [((3, 48, 64),), ((3, 48, 80),)]).shapes == [[3, 48, "width"]]


def test_a_block_knows_its_length_from_the_text_of_its_caller():
    declared = declare(["hidden", "bias"], [((2, 9, 64), (2, 1, 9, 9))], outer_lengths={9})
    assert declared.shapes == [["batch", "length", 64], ["batch", 1, "length", "length"]]
    assert not declared.takes(((2, 9, 64), (2, 1, 9, 8)))


def test_the_callers_buckets_are_taken_as_they_are():
    declared = text((3, 10), given={"batch": Buckets(2, 4), "length": Buckets(16, 24)})
    assert buckets(declared) == [(2, 16), (2, 24), (4, 16), (4, 24)]
