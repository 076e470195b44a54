"""Large frames in first-k and in restart mode, which nobody copies in the caller."""

import ctypes
import mmap
import os
import random
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec

SHAPE = (150, 151, 3)  # no multiple of a page
IMAGE = spaces.Box(0, 255, SHAPE, np.uint8)
RAISE, DIE_WRITING = 1, 2


def frame(env_id, count):
    return np.full(SHAPE, (37 * env_id + count) % 251, np.uint8)


class Camera(gymnasium.Env):
    """Each frame tells whose it is, and after how many calls. All are drawn in one buffer."""

    self_contained = True
    observation_space, action_space = IMAGE, spaces.Discrete(3)

    def __init__(self, env_id):
        self.env_id, self.count, self.buffer = env_id, 0, frame(0, 0)

    def reset(self, *, seed=None, options=None):
        return self.show(), {}

    def step(self, action):
        if action == RAISE:
            raise ValueError("asked to")
        return half_readable() if action == DIE_WRITING else self.show(), 0.0, False, False, {}

    def show(self):
        self.count += 1
        self.buffer[:] = frame(self.env_id, self.count)
        return self.buffer

    @staticmethod
    def image_of(obs):
        return obs


class Nested(Camera):
    self_contained = True
    observation_space = spaces.Dict(image=IMAGE, name=spaces.Text(9), id=spaces.Discrete(99))

    def show(self):
        return {"image": super().show(), "name": "camera", "id": self.env_id}

    @staticmethod
    def image_of(obs):
        assert len(obs["name"]) == len(obs["id"]) == len(obs["image"])
        return obs["image"]


class Mirrored(Camera):
    """The core hands such a frame to the writer, after it has claimed a row."""

    self_contained = True

    def show(self):
        return super().show()[..., ::-1]


class OneScreen(Camera):
    screen = frame(0, 0)

    def show(self):
        self.screen[:] = super().show()
        return self.screen


SHARED = {"image": frame(0, 0)}


def fill_shared(image, env_id):
    SHARED["image"][:], SHARED["id"] = image, env_id
    return SHARED


def half_readable():
    """Return a frame whose reader is killed halfway through."""
    with open(f"frame-{os.getpid()}", "w+b") as file:
        file.write(bytes([255]) * frame(0, 0).nbytes)
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)
        file.truncate(len(memory) // 2)
    return np.ndarray(SHAPE, np.uint8, memory)


def cameras(count, kind=Camera, **options):
    factories = [lambda env_id=env_id: kind(env_id) for env_id in range(count)]
    return shmvec.AsyncVectorEnv(factories, **{"num_workers": 2} | options)


def shows(images, env_ids, counts):
    pairs = zip(images, env_ids, strict=True)
    return all((image == frame(x, counts[x])).all() for image, x in pairs)


def lent_share(envs, counts, k, rounds=40):
    lent = 0
    envs.send(np.zeros(envs.num_envs, int))
    for _ in range(rounds):
        envs.get_attr("count")  # behind the steps, so that no row is half written
        batch = envs.recv(k)
        counts[batch.env_ids] += 1
        assert shows(batch.obs, batch.env_ids, counts)
        lent += not batch.obs.flags.owndata
        envs.send(np.zeros(k, int), batch.env_ids)
    counts[envs.recv().env_ids] += 1
    return lent / rounds


@pytest.mark.parametrize(("kind", "k"), [(Camera, 4), (Camera, 3), (Mirrored, 4)])
def test_recv_lends_most_batches(kind, k):
    with cameras(8, kind) as envs:
        envs.reset()
        assert lent_share(envs, np.ones(8, int), k) > 0.6


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Camera, {}),
        (Camera, {"num_workers": 6, "on_error": "restart"}),
        (OneScreen, {}),
        (Nested, {}),
        (Mirrored, {"threaded": True}),
    ],
)
def test_every_frame_is_right_and_stays_so_while_it_is_held(kind, options):
    rng, counts, held = random.Random(0), np.ones(6, int), []

    def check(obs, env_ids):
        images = kind.image_of(obs)
        assert shows(images, env_ids, counts)
        if rng.random() < 0.3:
            images[...] = 254
        held.append((part := images[rng.randrange(2) :], part.copy()))
        assert all((view == copy).all() for view, copy in held)
        held[:] = [each for each in held if rng.random() < 0.6]

    with cameras(6, kind, **options) as envs:
        envs.reset()
        for _ in range(300):
            idle = np.setdiff1d(np.arange(6), envs.in_flight).tolist()
            if len(idle) == 6 and rng.random() < 0.3:
                mask = np.array([True] + [rng.random() < 0.5 for _ in range(5)])
                counts += mask
                check(envs.reset(options={"reset_mask": mask})[0], range(6))
                counts += 1
                check(envs.step(np.zeros(6, int))[0], range(6))
                continue
            ids = rng.sample(idle, rng.randint(len(idle) // 2, len(idle)))
            if rng.random() < 0.1:
                envs.send_reset(ids)
            else:
                envs.send(np.zeros(len(ids), int), ids)
            batch = envs.recv(min(rng.randint(1, 8), len(envs.in_flight)))
            counts[batch.env_ids] += 1
            check(batch.obs, batch.env_ids)


def stepped(envs, way, actions):
    if way == "lock-step":
        return envs.step(actions)[0]
    envs.send(actions)
    return envs.recv().obs


def repeated(envs):
    """Reset env 0 alone."""
    return envs.reset(options={"reset_mask": np.arange(envs.num_envs) == 0})[0]


@pytest.mark.parametrize("way", ["lock-step", "first-k"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"on_error": "restart"},
        {"num_workers": 0},
        {"shared_memory": False},
        {"shared_memory": False, "on_error": "restart"},
    ],
)
def test_unknown_neighbours_keep_their_last_frames_whatever_the_caller_does(way, options):
    with cameras(4, OneScreen, **options) as envs:
        envs.reset()
        stepped(envs, way, [0] * 4)[...] = 254
        assert shows(repeated(envs), range(4), [3, 2, 2, 2])


@pytest.mark.parametrize("way", ["lock-step", "first-k"])
def test_unknown_neighbours_keep_their_last_frames_in_a_worker_that_was_replaced(way):
    class Hangs(OneScreen):
        def step(self, action):
            if action:
                threading.Event().wait()
            return super().step(action)

    with cameras(4, Hangs, num_workers=1, step_timeout=1) as envs:
        envs.reset()
        with pytest.raises(shmvec.StepTimeoutError):
            envs.step([1, 0, 0, 0])
        envs.reset()
        stepped(envs, way, [0] * 4)[...] = 254
        assert shows(repeated(envs), range(4), [3, 2, 2, 2])


def test_neighbours_keep_their_last_frames_after_a_setting_has_made_them_unknown():
    def make():
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(env, np.copy, IMAGE)

    def on_one_screen(env_id):
        return lambda obs: fill_shared(frame(env_id, 1), env_id)["image"]

    with shmvec.AsyncVectorEnv([make] * 4, num_workers=1) as envs:
        envs.set_attr("func", [on_one_screen(env_id) for env_id in range(4)])
        envs.reset()
        envs.step([0] * 4)
        assert shows(repeated(envs), range(4), [1] * 4)


def test_an_env_that_cannot_say_whether_it_is_self_contained_is_not():
    class Unsure(OneScreen):
        @property
        def self_contained(self):
            raise RuntimeError("not connected")

    for options in {}, {"num_workers": None}:
        with cameras(4, Unsure, **options) as envs:
            envs.reset()
            envs.step([0] * 4)
            assert shows(repeated(envs), range(4), [3, 2, 2, 2])


@pytest.mark.parametrize(
    "shown",
    [
        lambda shared: shared,
        dict,
        lambda shared: shared | {"image": shared["image"][:]},
        lambda shared: shared | {"image": shared["image"].copy()},
    ],
    ids=["one dict", "one image", "a new view", "a new image"],
)
def test_unknown_neighbours_may_share_any_part_of_an_observation(shown):
    class Shares(Camera):
        observation_space = spaces.Dict(image=IMAGE, id=spaces.Discrete(99))

        def show(self):
            return shown(fill_shared(super().show(), self.env_id))

    with cameras(4, Shares) as envs:
        envs.reset()
        envs.step([0] * 4)[0]["image"][...] = 254
        obs = repeated(envs)
        assert shows(obs["image"], range(4), [3, 2, 2, 2])
        assert obs["id"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("way", ["lock-step", "first-k"])
@pytest.mark.parametrize("says", [False, True])
def test_a_repeat_shows_what_the_step_returned_although_a_thread_draws_on(way, says, tmp_path):
    for name in "go", "done":
        os.mkfifo(tmp_path / name)

    class Live(Camera):
        self_contained = says

        def draw(self):
            (tmp_path / "go").read_text()
            self.buffer[:] = 254
            (tmp_path / "done").write_text("")

        def step(self, action):
            if self.env_id == 1:
                threading.Thread(target=self.draw, daemon=True).start()
            return super().step(action)

    with cameras(2, Live, self_contained=False if says else None) as envs:
        envs.reset()
        stepped(envs, way, [0, 0])
        (tmp_path / "go").write_text("")
        (tmp_path / "done").read_text()
        assert shows(repeated(envs), range(2), [3, 2])


def test_a_call_does_not_read_the_frame_of_an_env_that_has_failed():
    class Frees(Camera):
        self_contained = True

        def reset(self, *, seed=None, options=None):
            self.memory = mmap.mmap(-1, self.buffer.nbytes)
            address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
            pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8))
            self.buffer = np.ctypeslib.as_array(pointer, SHAPE)
            return super().reset()

        def step(self, action):
            if action == RAISE:  # unreadable from here on
                ctypes.CDLL(None).mprotect(self.buffer.ctypes, ctypes.c_size_t(len(self.memory)), 0)
            return super().step(action)

    with cameras(2, Frees) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="asked to"):
            envs.step([RAISE, 0])
        assert envs.get_attr("count") == (1, 2)


def test_a_call_leaves_a_row_alone_that_found_no_free_slot():
    with cameras(4) as envs:
        held = [envs.reset()[0], *(envs.step([0] * 4)[0] for _ in range(3))]
        envs.send([0] * 4)
        envs.call("show")
        batch = envs.recv()
        assert shows(batch.obs, batch.env_ids, [len(held) + 1] * 4)


def test_a_constant_that_all_envs_show_makes_no_frame_shared():
    class WithMap(Camera):
        self_contained, chart = True, frame(0, 0)
        observation_space = spaces.Dict(image=IMAGE, chart=IMAGE)

        def show(self):
            return {"image": super().show(), "chart": self.chart}

    with cameras(4, WithMap) as envs:
        for leaf in envs.reset()[0].values():
            leaf[...] = 254
        obs = repeated(envs)
        assert shows(obs["image"], range(4), [2, 1, 1, 1])
        assert (obs["chart"] == WithMap.chart).all()


def test_idle_envs_that_share_a_buffer_keep_their_own_last_frames():
    with cameras(6, OneScreen, self_contained=True) as envs:
        envs.reset()  # envs 1 and 4 stay as they are then, and 2 and 5 after one step
        counts = np.ones(6, int)
        for env_ids in [[0, 2, 3, 5], *[[0, 3]] * 30]:
            envs.send(np.zeros(len(env_ids), int), env_ids)
            batch = envs.recv()
            counts[env_ids] += 1
            assert shows(batch.obs, batch.env_ids, counts)
        counts[0] += 1
        assert shows(envs.reset(options={"reset_mask": np.arange(6) == 0})[0], range(6), counts)


@pytest.mark.parametrize("way", ["lock-step", "first-k"])
def test_a_call_that_draws_over_the_last_frame_changes_no_repeat_or_snapshot(way):
    with cameras(4) as envs:
        envs.reset()
        stepped(envs, way, [0] * 4)
        envs.call("show")
        batch = envs.restore(envs.snapshot())
        assert shows(batch[0], range(4), [2] * 4)
        envs.call("show")
        obs, _ = envs.reset(options={"reset_mask": np.arange(4) == 0})
        assert shows(obs, range(4), [5, 2, 2, 2])


@pytest.mark.parametrize("way", ["lock-step", "first-k"])
@pytest.mark.parametrize("fault", [RAISE, DIE_WRITING])
def test_a_lost_episode_ends_on_the_last_frame_although_the_caller_changed_it(way, fault):
    def step(actions):
        if way == "lock-step":
            obs, _, _, truncated, _ = envs.step(actions)
            return np.arange(4), obs, truncated
        envs.send(actions)
        batch = envs.recv()
        return batch.env_ids, batch.obs, batch.truncated

    with cameras(4, num_workers=4, on_error="restart") as envs:
        envs.reset()
        counts = np.ones(4, int)
        for victim in [0, 1, 2, 3, 0]:  # more kills than there are slots to lose
            step(np.zeros(4, int))[1][...] = 254
            counts += 1 + (np.arange(4) != victim)
            env_ids, obs, truncated = step(fault * (np.arange(4) == victim))
            assert shows(obs, env_ids, counts)
            assert env_ids[truncated].tolist() == [victim]
            counts[victim] = 0
            counts += 1
            env_ids, obs, _ = step(np.zeros(4, int))
            assert shows(obs, env_ids, counts)
        del obs
        assert lent_share(envs, counts, 2) > 0.6


def test_a_worker_that_dies_in_its_row_holds_up_no_other():
    with cameras(4, num_workers=4, on_error="restart") as envs:
        envs.reset()
        envs.send([DIE_WRITING], [0])
        counts, lost = np.ones(4, int), None
        envs.send([0, 0, 0], [1, 2, 3])
        while lost is None:
            batch = envs.recv(2)
            counts[batch.env_ids] += batch.env_ids != 0
            assert shows(batch.obs, batch.env_ids, counts)
            others = batch.env_ids[batch.env_ids != 0]
            envs.send(np.zeros(len(others), int), others)
            lost = batch.truncated[batch.env_ids == 0] if len(others) < 2 else None
        assert lost.tolist() == [True]


def test_a_forked_child_keeps_the_batches_of_first_k():
    with cameras(8) as envs:
        envs.reset()
        envs.send(np.zeros(8, int))
        envs.get_attr("count")
        batches = [envs.recv(5)]
        envs.send(np.zeros(5, int), batches[0].env_ids)
        envs.get_attr("count")
        batches.append(envs.recv(5))  # it lies in two slots
        assert not any(each.obs.flags.owndata for each in batches)
        copies, (reader, writer) = [each.obs.copy() for each in batches], os.pipe()
        if not (child := os.fork()):
            os.read(reader, 1)
            os._exit(any((x.obs != y).any() for x, y in zip(batches, copies, strict=True)))
        for each in batches:
            each.obs[...] = 254
        os.write(writer, b".")
        assert os.waitpid(child, 0)[1] == 0
        os.close(reader)
        os.close(writer)
