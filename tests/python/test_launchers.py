"""However its ranks are started, a job gives the result of plain training."""

import contextlib
import ipaddress
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from torch.distributed import TCPStore

import jobs
import program

DEEPSPEED = os.environ.get("DEEPSPEED_LAUNCHER") or shutil.which("deepspeed")
ENVIRONMENT = {**jobs.ENVIRONMENT, "MASTER_PORT": None, "GLOO_SOCKET_IFNAME": None}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def train(job, launcher=(), **variables):
    return program.run("train", job.file, "--device", "cpu", env=ENVIRONMENT | variables, launcher=launcher)


def train_together(job, environments, launchers=None):
    """Starts the program once for each environment, and checks the result."""
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                program.started("train", job.file, "--device", "cpu", env=ENVIRONMENT | variables, launcher=launcher)
            )
            for variables, launcher in zip(environments, launchers or [()] * len(environments), strict=True)
        ]
        for process in processes:
            result = program.finished(process, timeout=60)
            assert result.returncode == 0, result.stderr
    job.assert_matches_oracle()


@pytest.mark.skipif(not DEEPSPEED, reason="deepspeed is not on PATH, and DEEPSPEED_LAUNCHER does not name it")
def test_deepspeed_starts_the_ranks(make_job):
    job = make_job(ranks=2, stage=3)
    options = ["--hostfile", job.folder / "none", "--num_gpus", 2, "--master_port", free_port(), "--no_python"]
    train(job, [DEEPSPEED, *options], DS_ACCELERATOR="cpu")
    job.assert_matches_oracle()


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI's mpirun is not installed")
def test_mpirun_starts_the_ranks_with_no_address_given(make_job):
    job = make_job(ranks=2, stage=3)
    train(job, ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2])
    job.assert_matches_oracle()


def test_the_tasks_of_srun_meet_at_the_first_host_of_uneven_nodes(make_job):
    step = {
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_ID": 0,
        "SLURM_NTASKS": 3,
        "SLURM_STEP_TASKS_PER_NODE": "2,1",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
    }
    tasks = [{"SLURM_PROCID": rank, "SLURM_NODEID": rank // 2, "SLURM_LOCALID": rank % 2} for rank in range(3)]
    train_together(make_job(ranks=3, stage=3), [step | task for task in tasks])


def test_an_sbatch_script_starts_its_own_ranks(make_job):
    job = make_job(ranks=2, stage=3)
    train(job, SLURM_JOB_ID=1, SLURM_PROCID=0, SLURM_NTASKS=8, SLURM_LOCALID=0, SLURM_NODEID=0, NPROC_PER_NODE=2)
    job.assert_matches_oracle()


def nodes(count, ranks_each, addresses):
    shared = {"NNODES": count, "NPROC_PER_NODE": ranks_each, "MASTER_PORT": free_port()}
    return [shared | {"NODE_RANK": node, "MASTER_ADDR": address} for node, address in enumerate(addresses)]


def test_two_nodes_of_two_ranks_meet_on_loopback(make_job):
    job = make_job(ranks=4, stage=3, per_device_train_batch_size=2)
    train_together(job, nodes(2, 2, ["127.0.0.1"] * 2))


def test_under_torchrun_node_0_may_call_itself_localhost_where_the_others_do_not(make_job):
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # As torchrun's agent serves it.
    shared = {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": store.port, "WORLD_SIZE": 2}
    shared |= {"LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0}
    addresses = ["localhost", "127.0.1.1"]  # The second does not reach a socket that listens on 127.0.0.1.
    ranks = [shared | {"RANK": node, "GROUP_RANK": node, "MASTER_ADDR": at} for node, at in enumerate(addresses)]
    train_together(make_job(ranks=2, stage=3), ranks)


def kubeflow_pods():
    """As a PyTorchJob describes them: RANK counts the pods."""
    shared = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": "auto", "PET_MASTER_ADDR": "localhost", "WORLD_SIZE": 2}
    shared["PET_MASTER_PORT"] = free_port()
    return [shared | {"PET_NODE_RANK": pod, "RANK": pod} for pod in range(2)]


def mpich_ranks():
    shared = {"PMI_SIZE": 2, "MPI_LOCALNRANKS": 2, "MASTER_PORT": free_port()}
    return [shared | {"PMI_RANK": rank, "MPI_LOCALRANKID": rank} for rank in range(2)]


def deepspeed_ranks():
    """Where the host's name is given as the address, it is never looked up."""
    shared = {"WORLD_SIZE": 2, "LOCAL_SIZE": 2, "MASTER_ADDR": "this-host.invalid", "MASTER_PORT": free_port()}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(2)]


@pytest.mark.parametrize("environments", [kubeflow_pods, mpich_ranks])
def test_processes_that_were_started_as_one_job_train_together(make_job, environments):
    train_together(make_job(ranks=2, stage=3), environments())


def listening_addresses(pid):
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:
                raw = bytes.fromhex(fields[1].split(":")[0])
                yield ipaddress.ip_address(b"".join(raw[at : at + 4][::-1] for at in range(0, len(raw), 4)))


@pytest.mark.parametrize("environments", [kubeflow_pods, deepspeed_ranks])
def test_ranks_on_one_machine_listen_on_loopback_only(make_job, environments):
    job = make_job(ranks=2, stage=3, max_steps=10**6)
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(program.started("train", job.file, "--device", "cpu", env=ENVIRONMENT | variables))
            for variables in environments()
        ]
        addresses = set()  # Sampled from the start: the watch listens only until all have joined.
        log = job.output / "trainer_log.jsonl"
        while not (log.exists() and log.stat().st_size):
            assert all(rank.poll() is None for rank in ranks), [program.finished(rank).stderr for rank in ranks]
            addresses.update(address for rank in ranks for address in listening_addresses(rank.pid))
            time.sleep(0.005)
        addresses.update(address for rank in ranks for address in listening_addresses(rank.pid))
    assert addresses == {ipaddress.ip_address("127.0.0.1")}


def test_a_port_that_is_taken_is_named(make_job):
    with socket.create_server(("127.0.0.1", 0)) as other:
        variables = deepspeed_ranks()[0] | {"MASTER_PORT": other.getsockname()[1]}
        result = program.run("train", make_job(ranks=2).file, env=ENVIRONMENT | variables, check=False)
    assert "Set MASTER_PORT" in program.only_error(result)


@pytest.mark.parametrize(("policy", "spins"), [(None, 1000), ("passive", 0)])
def test_waiting_threads_spin_briefly_unless_the_user_has_chosen(make_job, policy, spins):
    variables = {"OMP_DISPLAY_ENV": "verbose", "OMP_WAIT_POLICY": policy, "GOMP_SPINCOUNT": None}
    assert f"GOMP_SPINCOUNT = '{spins}'" in make_job(max_steps=1).train(env=variables).stderr  # libgomp's own report.


ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Exist only inside the namespaces, which have no route out.


@pytest.fixture
def two_hosts():
    """For each of two network namespaces, joined by a cable, the command that runs a program in it."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces take root and iproute2")

    def ip(*words):
        subprocess.run(["ip", *words], check=True)

    names = [f"shardfit-test-{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True, check=False)
            if made.returncode != 0:
                pytest.skip(f"this machine allows no network namespaces: {made.stderr.strip()}")
            stack.callback(ip, "netns", "delete", name)  # The cable goes with it.
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield [("ip", "netns", "exec", name) for name in names]


# Debian's /etc/hosts makes a host's own name a loopback address, so node 0 may see MASTER_ADDR as one.
@pytest.mark.parametrize("as_node_0_sees_it", [ADDRESSES[0], "127.0.1.1"])
def test_two_nodes_meet_across_a_network(make_job, two_hosts, as_node_0_sees_it):
    train_together(make_job(ranks=2, stage=3), nodes(2, 1, [as_node_0_sees_it, ADDRESSES[0]]), two_hosts)


def test_the_variables_of_mpirun_serve_across_a_network(make_job, two_hosts):
    shared = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_RANK": 0, "OMPI_COMM_WORLD_LOCAL_SIZE": 1}
    shared["SHARDFIT_SHARED_MEMORY"] = 0  # The two hosts differ only in their networks.
    ranks = [shared | {"OMPI_COMM_WORLD_RANK": rank, "MASTER_ADDR": ADDRESSES[0]} for rank in range(2)]
    train_together(make_job(ranks=2, stage=3), ranks, two_hosts)


def test_a_node_that_does_not_know_its_number_is_refused_instead_of_waiting(make_job):
    result = make_job().train(env={"NNODES": 2, "MASTER_ADDR": "127.0.0.1"}, check=False)
    assert result.returncode == 2
    assert "NODE_RANK" in program.only_error(result)


def test_a_node_with_another_number_of_ranks_is_refused_instead_of_waiting(make_job):
    job = make_job(ranks=2, stage=3)
    first, second = nodes(2, 1, ["127.0.0.1"] * 2)
    arguments = ("train", job.file, "--device", "cpu")
    with program.started(*arguments, env=ENVIRONMENT | first):
        result = program.run(*arguments, env=ENVIRONMENT | second | {"NPROC_PER_NODE": 2}, check=False)
    assert result.returncode == 2
    assert "4 ranks" in program.only_error(result)
