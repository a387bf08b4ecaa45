"""Reading OpenAI request bodies."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from radix.spelling import spell_ids
from slime_router.api.chat import BadParameter, ChatRequest, Json, refuse_unknown
from slime_router.rollout.request import Request
from slime_router.text.template import Message

# Named as in SGLang's `sampling_params`.
SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "stop", "logit_bias", "top_k", "min_p",
            "repetition_penalty", "stop_token_ids", "stop_regex", "ignore_eos", "no_stop_trim", "skip_special_tokens",
            "regex", "ebnf", "json_schema", "custom_params")  # fmt: skip
RENAMED = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}
TO_WORKER = ("lora_path", "extra_key", "cache_salt", "priority", "custom_logit_processor")
# They tell a provider how to bill, store or cache a call, and do not change the reply.
IGNORED = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)

Count = Annotated[int, Meta(ge=0)]


class Part(Struct):
    type: str
    text: str = ""


class Function(Struct):
    name: str
    arguments: str | Json = "{}"


class ToolCall(Struct):
    function: Function
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = False


class Body(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1)] | None = 1
    max_tokens: Count | None = None
    response_format: Json | None = None
    lora_path: str | None = None
    rid: str | None = None
    session_id: str | int | None = None


class ChatBody(Body, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: Count | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = False
    top_logprobs: Count | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = False


class CompletionBody(Body, kw_only=True):
    prompt: str | list[Any]
    logprobs: Count | None = None
    echo: bool | None = None
    best_of: int | None = None


def _schema(response_format: Json) -> str | None:
    kind, named = response_format.get("type"), response_format.get("json_schema")
    if kind == "json_schema" and isinstance(named, dict) and isinstance(named.get("schema"), dict):
        return msgspec.json.encode(named["schema"]).decode()
    if kind not in ("text", "json_object"):
        raise BadParameter("response_format", "must be text, json_object, or json_schema with a schema")
    return '{"type":"object"}' if kind == "json_object" else None


def _request(content: Json, body: Body, session: str, max_tokens: int | None, top_logprobs: int | None) -> Request:
    refuse_unknown(content, {*body.__struct_fields__, *SAMPLING, *RENAMED, *TO_WORKER, *IGNORED})
    params = {RENAMED.get(name, name): content[name] for name in (*SAMPLING, *RENAMED) if content.get(name) is not None}
    params["max_new_tokens"] = max_tokens
    if body.response_format and (schema := _schema(body.response_format)):
        params["json_schema"] = schema
    fields = {name: content[name] for name in TO_WORKER if content.get(name) is not None}
    return Request(
        params=params,
        fields=fields | ({"top_logprobs_num": top_logprobs} if top_logprobs else {}),
        rid=body.rid or "",
        session=session,
        adapter=body.lora_path or "",
        unmergeable="custom_logit_processor" in fields,
        stream=bool(body.stream),
    )


def _arguments(function: Function) -> Json:
    if isinstance(function.arguments, dict):
        return function.arguments
    try:
        return msgspec.json.decode(function.arguments.strip() or "{}", type=Json)
    except (ValueError, RecursionError):
        raise BadParameter(
            "messages", f"has a call to {function.name!r:.80} whose arguments are not a JSON object"
        ) from None


def _message(given: ChatMessage) -> Message:
    content = given.content or ""
    if not isinstance(content, str):
        if other := next((part.type for part in content if part.type != "text"), None):
            raise BadParameter("messages", f"has a content part of type {other!r:.40}; only text is supported")
        content = "".join(part.text for part in content)
    message: Message = {"role": "system" if given.role == "developer" else given.role, "content": content}
    if reasoning := given.reasoning_content or given.reasoning:
        message["reasoning_content"] = reasoning
    if given.tool_calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": _arguments(call.function)},
            }
            for call in given.tool_calls
        ]
    if given.tool_call_id:
        message["tool_call_id"] = given.tool_call_id
    if given.name:
        message["name"] = given.name
    return message


def _function_name(tool: Json, param: str) -> str:
    function = tool.get("function")
    if (
        tool.get("type", "function") != "function"
        or not isinstance(function, dict)
        or not isinstance(function.get("name"), str)
    ):
        raise BadParameter(param, "supports only functions, each with a name")
    if not isinstance(function.get("parameters") or {}, dict):
        raise BadParameter(param, "needs each function's parameters as a JSON schema")
    return str(function["name"])


def read_chat(content: Json, body: ChatBody, session: str) -> ChatRequest:
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    chat = ChatRequest(list(map(_message, body.messages)), _request(content, body, session, limit, body.top_logprobs))
    chat.tools, chat.one_call, chat.n = body.tools or [], body.parallel_tool_calls is False, body.n or 1
    for tool in chat.tools:
        _function_name(tool, "tools")
    if isinstance(body.tool_choice, dict):
        chat.choice, chat.named_tool = "required", _function_name(body.tool_choice, "tool_choice")
    else:
        chat.choice = body.tool_choice or "auto"
    chat.kwargs = ({"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}) | (
        body.chat_template_kwargs or {}
    )
    chat.prefill = bool(body.continue_final_message and chat.messages and chat.messages[-1]["role"] == "assistant")
    return chat


def read_completion(content: Json, body: CompletionBody, session: str) -> list[Request]:
    if body.echo:
        raise BadParameter("echo", "is not supported")
    if body.best_of not in (None, 1, body.n):
        raise BadParameter("best_of", "is not supported")
    single = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    requests = []
    for prompt in [body.prompt] if single else body.prompt:
        if not prompt or not isinstance(prompt, str | list):
            raise BadParameter("prompt", "must be a text or a list of token ids, or a list of those, and not empty")
        limit = body.max_tokens if "max_tokens" in content else 16  # OpenAI's default.
        requests.append(request := _request(content, body, session, limit, body.logprobs))
        request.text, request.ids = (prompt, None) if isinstance(prompt, str) else (None, spell_ids(prompt))
    return requests
