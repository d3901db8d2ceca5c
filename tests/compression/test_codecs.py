"""Each codec against its rule, and against the updates that are easy to get wrong."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedplat.compression import base, deft, selection, wire
from fedplat.compression.base import CodecContext
from fedplat.compression.quantisers import Form, Place
from fedplat.compression.registry import CODECS
from fedplat.compression.wire_codec import Packing
from fedplat.core.errors import MessageError
from fedplat.pipeline.error_feedback import RESIDUAL, ErrorFeedback

KINDS = [kind for kind, codec in CODECS.kinds.items() if not codec.is_plain]
PARTITIONED = ["deft", "micro", "exdyna"]


def codec_of(kind, **settings):
    return CODECS.parse({"kind": kind, **settings})


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


class Cohort:
    """Clients and a server that speak through a codec, with no training and no clock."""

    def __init__(self, codec, sizes):
        self.codec, self.sizes, self.feedback = codec, sizes, ErrorFeedback(codec, sizes)
        self.round, self.state, self.kept = 0, {}, {}

    def exchange(self, deltas, used=True, alter=lambda client, message: message):
        """What the server decodes, with a row of zeros for a client that it refuses."""
        self.round += 1
        clients = list(range(len(deltas)))
        decoder = self.decoder = self.codec.decoder(base.Cohort(0, self.round, self.sizes, clients, self.state))
        drafts = [
            self.feedback.compress(delta, self.kept.get(client, {}), decoder.place(client), brief)
            for client, delta, brief in zip(clients, deltas, decoder.briefs(), strict=True)
        ]
        self.firsts = {client: memoryview(alter(client, drafts[client].message)) for client in clients}
        self.requests = decoder.requests(0, self.firsts)
        decoded = np.zeros_like(deltas)
        for client, draft in enumerate(drafts):
            second = None
            if client in self.requests:
                draft = self.feedback.compress_again(draft.pending, decoder.place(client), self.requests[client])
                second = alter(client, draft.message)
            try:
                if client not in decoder.refused:
                    decoder.packet(client, [self.firsts[client], *filter(None, [second])]).add_to(decoded[client])
            except MessageError as error:
                decoder.refused[client] = str(error)
            if draft.pending is not None:
                self.kept[client] = self.feedback.commit(draft.pending, used)
        decoder.observe(decoded.mean(0))
        return decoded

    def residuals(self):
        return np.stack([state[RESIDUAL] for state in self.kept.values()])

    def nominations(self):
        packets = (wire.read(first, sum(self.sizes), self.decoder.place(c)) for c, first in self.firsts.items())
        return [packet.indices for packet in packets]


def decoded(update, kind, **settings):
    update = np.array(update, np.float32)
    return Cohort(codec_of(kind, **settings), [len(update)]).exchange(update[None])[0]


@pytest.mark.parametrize("kind", KINDS)
@given(sizes=st.lists(st.integers(0, 300), min_size=1, max_size=4).filter(sum), workers=st.integers(1, 5))
def test_all_that_was_sent_and_the_last_residual_are_the_sum_of_the_deltas(kind, sizes, workers):
    cohort, deltas = Cohort(codec_of(kind, feedback=True), sizes), normal(4, workers, sum(sizes))
    sent = sum(cohort.exchange(deltas[round], used) * used for round, used in enumerate([True, False, True, True]))
    np.testing.assert_allclose(sent + cohort.residuals(), deltas.sum(0), atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [0.0, -3.0, 1e-44, 1e15])
@pytest.mark.parametrize("sizes", [[1], [0, 2, 0], [700]])
@pytest.mark.filterwarnings("error")
def test_zero_constant_tiny_and_empty_tensors_with_more_workers_than_entries(kind, value, sizes):
    cohort = Cohort(codec_of(kind), sizes)
    for _ in range(3):
        found = cohort.exchange(np.full((4, sum(sizes)), value, np.float32))
        assert cohort.decoder.refused == {}
        assert np.isfinite(found).all()
        assert value or not found.any()
        assert abs(value) < 1 or (found.sum(1) * np.sign(value) > 0).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_an_update_that_is_not_finite_is_refused_and_leaves_the_residual(kind, value):
    cohort, deltas = Cohort(codec_of(kind, feedback=True), [50]), normal(3, 50)
    cohort.exchange(deltas)
    before, deltas[2, 7] = cohort.kept[2][RESIDUAL].copy(), value
    assert cohort.exchange(deltas)[:2].any()
    assert cohort.decoder.refused == {2: "its update is not finite"}
    assert np.array_equal(cohort.kept[2][RESIDUAL], before)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("error")
def test_a_client_that_sends_garbled_messages_costs_only_its_own_update(kind):
    cohort, rng, refusals = Cohort(codec_of(kind), [400, 200]), np.random.default_rng(0), 0

    def garble(client, message):
        at = rng.integers(len(message))
        return message[:at] + rng.bytes(rng.integers(3)) + message[at + 1 :] if client == 2 else message

    for seed in range(60):
        assert np.isfinite(cohort.exchange(normal(3, 600, seed=seed), alter=garble)).all()
        assert set(cohort.decoder.refused) <= {2}
        refusals += len(cohort.decoder.refused)
    assert refusals > 20


@given(st.integers(0, 60_000), st.floats(0, 1), st.sampled_from([3, 1000, 10**7]))
def test_top_k_is_a_stable_sort(size, share, distinct):
    magnitudes, k = np.random.default_rng(size).integers(distinct, size=size).astype(np.float32), int(share**4 * size)
    best = np.argsort(-magnitudes, kind="stable")[:k]
    assert np.array_equal(selection.top_k(magnitudes, k), np.sort(best[magnitudes[best] > 0]))


def test_top_k_worked_by_hand():
    assert decoded([1, -2, 2, -5, 2], "topk", density=0.6).tolist() == [0, -2, 2, -5, 0]
    assert decoded([1, -2, 0], "topk", density=0.001).tolist() == [0, -2, 0]
    assert decoded([1, -2, 0, 4], "topk", density=0.5, values="sign").tolist() == [0, -3, 0, 3]


def test_the_residual_can_decay():
    cohort = Cohort(codec_of("topk", density=0.5, decay=0.25), [2])
    cohort.exchange(np.array([[4, 9]], np.float32))
    assert cohort.exchange(np.array([[1, 2]], np.float32)).tolist() == [[4, 0]]


def test_half_precision():
    update = normal(1000) * np.logspace(-9, 4, 1000, dtype=np.float32)
    for kind, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
        assert np.array_equal(decoded(update, kind), torch.from_numpy(update).to(dtype).float())
    assert decoded([1e5, -1e9, 1e-9], "fp16").tolist() == [65504, -65504, 0]


def test_sign_sends_each_buckets_mean_magnitude():
    assert decoded([1, -3, 10], "sign", bucket=2).tolist() == [2, -2, 10]


@pytest.mark.parametrize("kind", ["qsgd", "dithered", "randk"])
def test_no_bias(kind):
    update = normal(40)
    found = Cohort(codec_of(kind), [40]).exchange(np.tile(update, (1500, 1)))
    assert (np.abs(found.mean(0) - update) < 4 * found.std(0) / math.sqrt(1500)).all()


def test_the_dithered_error_is_uniform():
    update = normal(50_000)
    error = (decoded(update, "dithered", bucket=50_000) - update) / (np.abs(update).max() / 3)
    assert np.abs(error).max() <= 0.5001
    assert error.var() == pytest.approx(1 / 12, rel=0.02)


def test_nested_decoding_equals_plain_and_resends_only_the_buckets_that_fail():
    deltas = np.random.default_rng(0).uniform(-1, 1, 2048).astype(np.float32) + 0.01 * normal(4, 2048)
    deltas[3, 512:1024] *= -1
    nested, plain = (Cohort(codec_of(kind, entropy=False), [2048]) for kind in ("nested-dithered", "dithered"))
    assert np.array_equal(nested.exchange(deltas), plain.exchange(deltas))
    assert {c: wire.read_indices(r, 4, Place(0, 1, c)).tolist() for c, r in nested.requests.items()} == {3: [1]}
    bits = [8 * len(nested.firsts[client]) / 2048 for client in (0, 2)]
    assert bits == pytest.approx([32 / 11 + 1 / 16, 8 / 5 + 1 / 8], abs=0.05)


@pytest.mark.parametrize("kind", ["topk", "randk", "sage"])
@pytest.mark.parametrize("values", ["float32", "sign"])
@given(most=st.integers(30, 3000))
def test_a_byte_budget_is_met_and_mostly_used(kind, values, most):
    codec, update = codec_of(kind, density=0.5, values=values), normal(50_000)
    assert (
        0.8 * most - 10
        <= len(codec.compress(update, CodecContext(Place(0, 1, 0), [50_000], budget_bytes=most, memory={})).message)
        <= most
    )


def test_sage_holds_its_density_as_updates_change_their_scale():
    cohort = Cohort(codec_of("sage", feedback=False), [20_000])
    for seed, scale in enumerate([1, 1, 100, 1e-3, 1]):
        assert 180 <= np.count_nonzero(cohort.exchange(scale * normal(1, 20_000, seed=seed) ** (1 + seed % 3))) <= 220


def test_sages_published_rule_worked_by_hand():
    memory, update = {"sage": np.array([3.0, 2.75])}, np.arange(1, 11, dtype=np.float32)
    codec_of("sage", density=0.1, rule="published").compress(update, CodecContext(Place(0, 1, 0), [10], memory=memory))
    # The mean has doubled, so the threshold is tried at 6, which lets half through.
    assert memory["sage"].tolist() == pytest.approx([6 * 2 / (1 + math.exp(0.1 - 0.5)), 5.5])


@pytest.mark.parametrize("kind", PARTITIONED)
def test_nominations_are_disjoint_and_the_union_is_exact_and_near_k(kind):
    cohort, before = Cohort(codec_of(kind), [30_000, 100, 9900]), 0
    for round in range(12):
        deltas = normal(5, 40_000, seed=round)
        found = cohort.exchange(deltas)
        nominated, union = np.concatenate(cohort.nominations()), found.any(0)
        assert len(set(nominated.tolist())) == len(nominated)
        assert np.array_equal(found[:, union], (deltas + before)[:, union])
        assert 320 <= union.sum() <= 400
        before = cohort.residuals()


def test_micros_partitions_rotate_and_its_published_threshold_creeps():
    cohort = Cohort(codec_of("micro", density=0.25, rule="published", max_union="none"), [16])
    for round, starts in ((1, [8, 0]), (2, [0, 8])):
        cohort.exchange(np.ones((2, 16), np.float32))
        assert [indices[0] for indices in cohort.nominations()] == starts
        assert cohort.state["threshold"] == pytest.approx(1 / (2 * 2) * 1.005**round)


@pytest.mark.parametrize(("size", "moved"), [(32_768, [509, 515]), (320, [2, 8])])
def test_exdyna_moves_blocks_away_from_the_busier_partition(size, moved):
    cohort = Cohort(codec_of("exdyna", density=0.05, feedback=False), [size])
    for round in range(4):
        cohort.exchange(normal(2, size, seed=round) * np.where(np.arange(size) < size / 5, 100, 1).astype(np.float32))
    assert cohort.state["blocks"] == moved


def test_deft_worked_by_hand():
    spans = deft.fragments([2, 12, 0, 6], 2)
    assert spans == [(0, 2), (2, 8), (8, 14), (14, 20)]
    # 8 x 5/10 is more than the first fragment holds; then 6 x 3/5, 3 x 2/2, and at least 1.
    assert deft.budgets([5, 3, 0, 2], spans, 8) == [2, 3, 1, 3]
    assert deft.bins(spans, [2, 3, 1, 3], 2, 8) == [[1, 2], [3]]


def test_a_nomination_outside_the_partition_is_refused():
    cohort, firsts = Cohort(codec_of("micro"), [1000]), []
    cohort.exchange(normal(2, 1000), alter=lambda c, m: (firsts.append(m), firsts[0] if len(firsts) == 2 else m)[1])
    assert cohort.decoder.refused == {1: "it nominates indices outside its partition"}


def test_one_clients_huge_nominations_do_not_set_everyones_threshold():
    cohort, deltas = Cohort(codec_of("micro", feedback=False), [9000]), normal(3, 9000)
    cohort.exchange(deltas * np.float32([[1], [1], [1e12]]))
    assert cohort.exchange(deltas).any(0).sum() == 90
    cohort.state["threshold"] = 1e20
    assert [cohort.exchange(normal(3, 9000, seed=n)).any(0).sum() for n in range(8)][-1] == 90
    whole = Packing(Form.BF16).pack(deltas[0], np.arange(9000 // 3), Place(0, 12, 0)).message
    cohort.round = 11
    cohort.exchange(deltas, alter=lambda client, message: message if client else whole)
    assert cohort.decoder.refused == {0: "it nominates 3,000 indices, where 180 are allowed"}


def test_defts_tiny_fragments_do_not_crowd_out_the_rest():
    found = Cohort(codec_of("deft"), [640, 10]).exchange(normal(70, 650))
    assert found.any(0).sum() == 6
    assert found[:, :640].any()
