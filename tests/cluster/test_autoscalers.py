"""Slices come from nothing, and are replaced, under the autoscalers that infra/ sets up."""

import asyncio
import contextlib
import functools

import pytest
import yaml

from slicerl.cluster.connection import connect
from slicerl.cluster.infra.manifest import Site, manifest
from slicerl.concurrency import until_done
from slicerl.config import ClusterConfig, Config
from slicerl.devices.hardware import SliceType
from slicerl.errors import LostError
from tests.cluster.pretend import pretend_cluster

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")
LEARNER = "v5litepod-32"
ROLLOUT = "v5litepod-8"


@contextlib.contextmanager
def head_alone():
    variables = {"RAY_CLOUD_INSTANCE_ID": "head", "RAY_NODE_TYPE_NAME": "headgroup"}
    with (
        pretend_cluster(head_variables=variables, no_monitor=True) as pod,
        connect(Config(cluster=ClusterConfig(mode="attach"))),
    ):
        yield pod


class Worker:
    """Holds a slice as the supervisor does, and takes another when it loses that one."""

    def __init__(self, slices, kind, is_learner):
        self.held = []
        self.fault = asyncio.Queue()
        self._slices = slices
        self._reserve = functools.partial(
            slices.reserve, "a worker", SliceType.parse(kind), urgent=is_learner
        )

    async def run(self):
        while True:
            with contextlib.suppress(LostError):
                async with self._reserve() as reservation:
                    self.held += reservation.slices
                    await until_done(self._slices.watch(reservation), self._fail())

    async def _fail(self):
        raise await self.fault.get()


class Run:
    def __init__(self, cloud, learner, rollouts):
        from slicerl.cluster.slices import SliceAllocator

        self._cloud = cloud
        self._slices = SliceAllocator(timeout_minutes=10)
        self.learner = Worker(self._slices, learner, True)
        self.rollouts = [Worker(self._slices, kind, False) for kind in rollouts]

    def play(self, scenario):
        workers = [worker.run() for worker in (self.learner, *self.rollouts)]
        asyncio.run(until_done(scenario(), *workers, self._slices.run()))

    async def until(self, is_reached, seconds=400):
        """The cloud moves only in here."""
        async with asyncio.timeout(seconds):
            while not is_reached():
                await self.ticks(1)

    async def ticks(self, count):
        for _ in range(count):
            self._cloud.tick()  # Ray starts nodes only from the main thread.
            await asyncio.sleep(0.3)


class TestWhatIsLaunched:
    """No host ever starts, so the head is the only process."""

    @pytest.fixture(scope="class")
    @classmethod
    def pod(cls):
        with head_alone() as pod:
            yield pod

    @pytest.fixture(autouse=True)
    def ask_at_once(self, pod, monkeypatch):
        monkeypatch.setattr("slicerl.cluster.slices._SETTLING_SECONDS", 0)

    def launched(self, cloud, rollouts, count):
        run = Run(cloud, LEARNER, rollouts)

        async def scenario():
            await run.until(lambda: len(cloud.created) >= count, 60)
            await run.ticks(4)

        run.play(scenario)
        return sorted(cloud.created)

    def test_kuberay_launches_every_slice_at_once(self, pod, monkeypatch):
        from tests.cluster.clouds import KubeRay

        def add_groups(spec):
            for learner, rollout in ("v5litepod-4", "v6e-16"), ("v5p-16", "v7x-16"):
                config = Config(cluster=ClusterConfig(learner_slice=learner, rollout_slice=rollout))
                site = Site(name="slicerl", project="project", zone=None, image="image", spot=True)
                _, cluster = yaml.safe_load_all(manifest(config, "kuberay", site))
                spec["workerGroupSpecs"] += cluster["spec"]["workerGroupSpecs"]

        cloud = KubeRay(pod, monkeypatch, boots=False, edit=add_groups)
        rollouts = [LEARNER, "v5litepod-4", *[ROLLOUT] * 3, "v5p-16", "v6e-16", "v7x-16"]
        assert self.launched(cloud, rollouts, 9) == [LEARNER, *rollouts]

    def test_a_kuberay_group_of_single_hosts_needs_no_resource_of_ours(self, pod, monkeypatch):
        from tests.cluster.clouds import KubeRay

        def edit(spec):
            del spec["workerGroupSpecs"][1]["resources"]

        cloud = KubeRay(pod, monkeypatch, boots=False, edit=edit)
        assert self.launched(cloud, [ROLLOUT], 2) == [LEARNER, ROLLOUT]

    def test_eight_chips_on_two_hosts_are_one_replica(self, pod, monkeypatch):
        from tests.cluster.clouds import KubeRay

        def edit(spec):
            group = spec["workerGroupSpecs"][1]
            group |= {"numOfHosts": 2, "resources": {f"TPU-{ROLLOUT}-chips": "4"}}
            group["template"]["spec"]["containers"][0]["resources"]["limits"]["google.com/tpu"] = 4

        cloud = KubeRay(pod, monkeypatch, boots=False, edit=edit)
        assert self.launched(cloud, [ROLLOUT] * 3, 4) == [LEARNER, *[ROLLOUT] * 3]

    def test_gcp_is_asked_only_for_what_training_needs_to_start(self, pod, monkeypatch):
        from tests.cluster.clouds import Gcp

        cloud = Gcp(pod, monkeypatch, boots=False)
        assert self.launched(cloud, [ROLLOUT] * 4, 2) == [LEARNER, ROLLOUT]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Gcp", "KubeRay"])
def test_slices_come_from_nothing_and_broken_and_sick_ones_are_replaced(name, monkeypatch):
    with head_alone() as pod:
        from slicerl.cluster.calls import SickError
        from tests.cluster import clouds

        cloud = getattr(clouds, name)(pod, monkeypatch, boots=True)
        run = Run(cloud, LEARNER, [ROLLOUT] * 3)
        learner, first = run.learner, run.rollouts[0]

        async def scenario():
            if name == "Gcp":
                await run.until(lambda: len(cloud.created) > 2)
                assert learner.held and first.held
            await run.until(lambda: all(worker.held for worker in (learner, *run.rollouts)))
            await run.ticks(10)
            assert sorted(cloud.created) == [LEARNER, *[ROLLOUT] * 3]
            assert len(learner.held[0].hosts) == 8

            cloud.lose_host(learner.held[0].name, 3)
            await run.until(lambda: len(learner.held) == 2)
            broken, whole = ({host.id for host in one.hosts} for one in learner.held)
            assert len(whole) == 8
            assert not broken & {node.node_id for node in pod.nodes.values()}

            first.fault.put_nowait(SickError("a chip halted"))
            await run.until(lambda: len(first.held) == 2)
            sick, sound = first.held
            assert sick.id != sound.id
            await run.ticks(10)
            assert sorted(cloud.created) == [*[LEARNER] * 2, *[ROLLOUT] * 4]
            assert name != "Gcp" or sick.name not in cloud.slices

        run.play(scenario)


@pytest.mark.slow
def test_gcp_launches_a_replacement_though_the_useless_slice_is_still_there(monkeypatch):
    with head_alone() as pod:
        from slicerl.cluster.calls import SickError
        from tests.cluster.clouds import Gcp

        cloud = Gcp(pod, monkeypatch, boots=True, cleans_up=False)
        run = Run(cloud, ROLLOUT, [])

        async def scenario():
            await run.until(lambda: run.learner.held)
            run.learner.fault.put_nowait(SickError("a chip halted"))
            await run.until(lambda: len(run.learner.held) == 2, 120)
            assert len(cloud.slices) == 2
            # Nothing is left on the sick one, so it idles and Ray deletes it.
            sick, sound = run.learner.held
            assert sick.id != sound.id
            assert len(pod.groups()) == 1

        run.play(scenario)
