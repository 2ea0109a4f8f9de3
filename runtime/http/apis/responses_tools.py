"""The tools of a request to the Responses API, each as a function that a chat template can show."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from latentserve.errors import RequestError
from latentserve.runtime.chat.bodies import Json

from .translation import ToolName

SEARCH = "tool_search"
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Function(Struct, tag="function"):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class CustomFormat(Struct):
    syntax: str | None = None
    definition: str | None = None


class Custom(Struct, tag="custom"):
    """It takes one text, which a model's calls can hold only as an argument."""

    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None


class Namespace(Struct, tag="namespace"):
    name: ToolName
    tools: list[Function | Custom]


class ToolSearch(Struct, tag=SEARCH):
    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None


class WebSearch(Struct, tag="web_search"):
    external_web_access: bool | None = None


Tool = Function | Custom | Namespace | ToolSearch | WebSearch


class Offer(NamedTuple):
    tool: Function | Custom | ToolSearch
    namespace: str | None = None

    def as_function(self, name: str) -> Json:
        tool = self.tool
        function: Json = {"name": name, "description": tool.description}
        if isinstance(tool, Custom):
            notes = [tool.description or "", "Give this tool's whole text as the string `input`."]
            if tool.format and tool.format.definition:
                notes.append(f"That text follows this {tool.format.syntax} grammar:\n{tool.format.definition}")
            function |= {"description": "\n\n".join(notes).lstrip(), "parameters": FREE_TEXT}
        else:
            function |= {"parameters": tool.parameters, "strict": tool.strict if isinstance(tool, Function) else None}
        return {"type": "function", "function": function}


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def offers_of(tools: Iterable[Tool], ignored: Collection[str]) -> dict[str, Offer]:
    """By the name that the model sees."""
    offers = {}
    for tool in tools:
        match tool:
            case Function() | Custom():
                offers[tool.name] = Offer(tool)
            case Namespace():
                offers |= {full_name(each.name, tool.name): Offer(each, tool.name) for each in tool.tools}
            case ToolSearch():
                offers[SEARCH] = Offer(tool)
            case WebSearch() if tool.external_web_access is not False and "web_search" not in ignored:
                # Without access it searches the provider's cache of pages. Codex offers that unasked, and we have none.
                reason = "this server cannot search the web; `--ignore-fields web_search` has it leave that tool out"
                raise RequestError(reason, field="tools")
    return offers
