import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiif_ray.backends import ResourceRequest
from tiif_ray.config.job import ResourcesConfig
from tiif_ray.errors import InputError
from tiif_ray.scheduler.placement import USABLE_FRACTION, GpuInfo, PlacementPolicy, place_workers
from tiif_ray.scheduler.pools import CheckpointQueue, EvaluatorPool, GeneratorPool
from tiif_ray.scheduler.queues import Batch
from tiif_ray.scheduler.resources import Node, ResourceManager
from tiif_ray.scheduler.scheduler import Scheduler


def create_scheduler(generator_gb, judge_gb, image_count=1000, **judge_request):
    scheduler = Scheduler()
    generator = GeneratorPool("generate", ResourceRequest(device="any", memory_gb=generator_gb))
    judge = EvaluatorPool(
        "judge", ResourceRequest(device="gpu", memory_gb=judge_gb, **judge_request)
    )
    judge.expected_count = image_count
    scheduler.add_pool(generator)
    scheduler.add_pool(judge)
    scheduler.enqueue_generation(
        generator, CheckpointQueue(0, "model", 1), Batch(0, np.arange(image_count))
    )
    return scheduler, generator, judge


def create_gpus(count, memory_gb=80):
    return [GpuInfo(index, "node", memory_gb) for index in range(count)]


def create_manager(can_grow=True, **config):
    return ResourceManager(ResourcesConfig(**config), can_grow=can_grow)


def test_place_workers_colocates_a_small_judge_and_generates_on_every_gpu():
    scheduler, generator, judge = create_scheduler(40, 24)
    place_workers(scheduler, create_gpus(4), PlacementPolicy(), 0)
    assert (len(generator.workers), len(judge.workers)) == (4, 1)


def test_place_workers_scales_judges_with_the_backlog():
    scheduler, _, judge = create_scheduler(40, 24)
    judge.returned_count, judge.compute_seconds, judge.load_seconds, judge.start_count = (
        100,
        5,
        60,
        1,
    )
    scheduler.enqueue_evaluation(judge, Batch(0, np.arange(7000)))
    place_workers(scheduler, create_gpus(8), PlacementPolicy(), 0)
    assert len(judge.workers) == 3


def test_place_workers_uses_new_gpus_and_requests_the_missing_ones():
    scheduler, generator, _ = create_scheduler(40, 24, image_count=10)
    assert place_workers(scheduler, [], PlacementPolicy(), 0).missing_gpus == 10
    assert place_workers(scheduler, create_gpus(3), PlacementPolicy(), 1).missing_gpus == 7
    assert len(generator.workers) == 3


def test_place_workers_releases_gpus_after_the_idle_timeout():
    scheduler, generator, judge = create_scheduler(40, 24)
    for worker in place_workers(scheduler, create_gpus(4), PlacementPolicy(), 0).start:
        scheduler.mark_worker_ready(worker, 0)
    generator.remove_batches()
    place_workers(scheduler, create_gpus(4), PlacementPolicy(idle_timeout_s=5), 6)
    spare_gpus = place_workers(
        scheduler, create_gpus(4), PlacementPolicy(idle_timeout_s=5), 7
    ).spare_gpus
    assert {gpu.id for gpu in spare_gpus} == set(range(4)) - set(judge.workers[0].gpu_ids)


@given(
    generator_gb=st.integers(1, 75),
    judge_gb=st.integers(1, 70),
    elastic_gb=st.integers(0, 40),
    judge_gpus=st.sampled_from([1, 2, 4]),
    node_shapes=st.lists(st.tuples(st.sampled_from([24, 48, 80]), st.integers(1, 8)), max_size=2),
    backlogs=st.lists(st.integers(0, 100_000), min_size=1, max_size=6),
)
def test_allocations_cover_each_minimum_and_never_exceed_a_gpu(
    generator_gb, judge_gb, elastic_gb, judge_gpus, node_shapes, backlogs
):
    scheduler, _, judge = create_scheduler(
        generator_gb, judge_gb * judge_gpus, gpus=judge_gpus, overhead_gb=3, elastic_gb=elastic_gb
    )
    judge.returned_count, judge.compute_seconds, judge.load_seconds, judge.start_count = (
        100,
        10,
        60,
        1,
    )
    nodes = {str(i): Node(16, count, gb) for i, (gb, count) in enumerate([*node_shapes, (80, 4)])}
    slots = [(name, node.gpu_memory_gb) for name, node in nodes.items() for _ in range(node.gpus)]
    gpus = [GpuInfo(index, *slot) for index, slot in enumerate(slots)]
    manager, budgets = create_manager(), {}
    for now, backlog in enumerate(backlogs):
        judge.remove_batches()
        scheduler.enqueue_evaluation(judge, Batch(0, np.arange(backlog)))
        policy = manager.update(scheduler.pools.values(), nodes, gpus)
        for worker in place_workers(scheduler, gpus, policy, now).start:
            scheduler.mark_worker_ready(worker, now)
            worker_gpus = [gpus[gpu_id] for gpu_id in worker.gpu_ids]
            budgets[worker] = manager.allocate(worker.pool, worker_gpus).memory_gb
            assert budgets[worker] >= (judge_gb + 3 if worker.pool is judge else generator_gb)
            assert len({gpu.node for gpu in worker_gpus}) == 1
        for gpu in gpus:
            used_gb = sum(budgets.get(w, 0) for w in scheduler.workers if gpu.id in w.gpu_ids)
            assert used_gb <= gpu.memory_gb * USABLE_FRACTION + 1e-9


def test_manager_gives_the_generator_all_memory_that_the_judge_leaves():
    _, generator, judge = create_scheduler(15, 16, overhead_gb=3, elastic_gb=5)
    manager, gpus = create_manager(), create_gpus(1)
    manager.update([generator, judge], {"node": Node(16, 1, 80)}, gpus)
    assert manager.allocate(judge, gpus).memory_gb == 24
    assert manager.allocate(generator, gpus).memory_fraction == (76 - 24) / 80


@pytest.mark.parametrize(("gpu_count", "expected"), [(8, 4), (2, 2)])
def test_manager_shards_a_judge_over_the_fewest_gpus_that_hold_its_preferred_size(
    gpu_count, expected
):
    _, _, judge = create_scheduler(40, 144, overhead_gb=3, elastic_gb=34)
    create_manager().update([judge], {"node": Node(64, gpu_count, 80)})
    assert judge.resource_request.gpus == expected


@pytest.mark.parametrize(
    ("node", "fix"), [(Node(64, 8, 24), "`gpus: 2`"), (Node(8, 1, 24), "2 such GPUs")]
)
def test_manager_rejects_an_oversized_generator_and_suggests_a_layout(node, fix):
    _, generator, _ = create_scheduler(40, 20)
    with pytest.raises(InputError, match=fix):
        create_manager().update([generator], {"node": node})


def test_manager_scales_cpu_pool_limits_with_the_cluster_unless_configured():
    ocr = EvaluatorPool("ocr", ResourceRequest(device="cpu"))
    fixed = EvaluatorPool("scorer", ResourceRequest(device="cpu"), max_workers=2)
    manager, limits = create_manager(), []
    for pod_count in (0, 32, 4):
        pods = {f"pod-{index}": Node(12, 1) for index in range(pod_count)}
        manager.update([ocr, fixed], {"head": Node(0), **pods})
        limits.append((ocr.max_workers, fixed.max_workers))
    assert limits == [(1, 2), (96, 2), (12, 2)]


def test_manager_shards_a_judge_once_a_new_node_reports_its_memory():
    _, _, judge = create_scheduler(40, 145, overhead_gb=3, elastic_gb=34)
    manager, nodes = create_manager(), {"head": Node(0), "node": Node(64, 8)}
    manager.update([judge], {"head": Node(0)})
    manager.update([judge], nodes)
    assert judge.resource_request.gpus == 1
    manager.update([judge], nodes, create_gpus(1))
    assert judge.resource_request.gpus == 4
    manager.update([judge], {"small": Node(8, 1, 24)})  # The large node was preempted.
    assert judge.resource_request.gpus == 4


def test_manager_keeps_using_gpus_while_all_gpu_nodes_are_preempted():
    _, generator, _ = create_scheduler(40, 20)
    manager = create_manager()
    assert manager.update([generator], {"head": Node(4), "node": Node(8, 1, 80)}).use_gpus
    assert manager.update([generator], {"head": Node(4)}).use_gpus


@pytest.mark.parametrize("options", [{"can_grow": False}, {"gpus": 0}])
def test_manager_rejects_a_gpu_only_pool_when_no_gpu_can_appear(options):
    _, _, judge = create_scheduler(40, 20)
    with pytest.raises(InputError, match="judge"):
        create_manager(**options).update([judge], {"node": Node(8)})
