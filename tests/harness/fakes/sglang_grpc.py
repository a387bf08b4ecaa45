"""SGLang's gRPC server: an abort by the whole id hangs, and a stream's last message repeats its last chunk."""

import asyncio
from contextlib import aclosing

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as messages
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as service

from slime_router.cli.launch import free_port
from tests.harness.fakes.front import Front, pairs_in


class FakeGrpc(Front, service.SglangSchedulerServicer):
    def __init__(self, worker):
        super().__init__(worker)
        self.url = f"grpc://127.0.0.1:{free_port()}"
        self._hanging = set()

    async def start(self):
        self._server = grpc.aio.server()
        service.add_SglangSchedulerServicer_to_server(self, self._server)
        self._server.add_insecure_port(self.url.removeprefix("grpc://"))
        await self._server.start()

    async def die(self):
        await self._server.stop(0)

    async def GetModelInfo(self, request, context):
        return messages.GetModelInfoResponse(weight_version="default", max_context_length=8192, max_req_input_len=2042)

    async def GetServerInfo(self, request, context):
        info = messages.GetServerInfoResponse(max_total_num_tokens=8192)
        info.server_args.update({"model_path": self.model.name, "context_length": 2048, "max_running_requests": 256})
        return info

    async def GetLoads(self, request, context):
        return messages.GetLoadsResponse(loads=[{"num_running_reqs": 3, "num_waiting_reqs": 2, "token_usage": 0.25}])

    async def FlushCache(self, request, context):
        return common_pb2.FlushCacheResponse(success=not self.worker.running, message="requests are running")

    async def Abort(self, request, context):
        self._hanging.add(request.request_id)
        self.worker.scheduler.abort(request.request_id)
        return messages.AbortResponse(success=True)

    async def Generate(self, request, context):
        self.requests.append(request)
        if self.faults:
            await context.abort(*self.faults.popleft())
        given, prompt, pairs = request.sampling_params, list(request.tokenized.input_ids), []
        params = {
            "stop": list(given.stop),
            "stop_token_ids": list(given.stop_token_ids),
            "ignore_eos": given.ignore_eos,
        }
        params["max_new_tokens"] = given.max_new_tokens if given.HasField("max_new_tokens") else None
        async with aclosing(self.sampled(prompt, params, request.request_id)) as events:
            async for event in events:
                if request.request_id in self._hanging:
                    await asyncio.Event().wait()
                pairs = pairs_in(event) if request.stream else pairs + pairs_in(event)
                ids = [token for token, _ in pairs]
                logprobs = {"token_ids": ids, "token_logprobs": [logprob for _, logprob in pairs]}
                if request.top_logprobs_num:
                    logprobs["top_logprobs"] = [{"values": [value], "token_ids": [token]} for token, value in pairs]
                shared = {"prompt_tokens": len(prompt), "output_logprobs": logprobs}
                if request.stream:
                    yield messages.GenerateResponse(chunk={"token_ids": ids, **shared})
                reason = event["meta_info"]["finish_reason"]
                if reason:
                    matched = reason.get("matched")
                    shared["matched_stop_str" if isinstance(matched, str) else "matched_token_id"] = matched
                    yield messages.GenerateResponse(
                        complete={"output_ids": ids, "finish_reason": reason["type"], **shared}
                    )
