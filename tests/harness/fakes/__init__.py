"""Other engines' servers, each in front of a scripted worker, with the traps that the real ones have."""

from tests.harness.fakes.dynamo import FakeDynamo
from tests.harness.fakes.sglang_grpc import FakeGrpc
from tests.harness.fakes.trtllm import FakeTensorRT
from tests.harness.fakes.vllm import FakeVLLM

FAKES = {"vllm": FakeVLLM, "sglang_grpc": FakeGrpc, "trtllm": FakeTensorRT, "dynamo": FakeDynamo}


async def fake(rig, engine, version="default", model=None, **options):
    """Its `worker` takes scripts, and notes what is sampled."""
    front = FAKES[engine](await rig.worker(model, incremental=True, version=version), **options)
    rig.push_async_callback(front.die)
    await front.start()
    return front
