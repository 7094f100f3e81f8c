"""Registers the tool `add` with OpenHands."""

from openhands import sdk
from openhands.sdk.tool import ToolExecutor

from tests.clients.episodes import add


class AddAction(sdk.Action):
    a: int
    b: int


class AddObservation(sdk.Observation):
    pass


class AddExecutor(ToolExecutor):
    def __call__(self, action, conversation=None):
        return AddObservation.from_text(add(action.a, action.b))


class AddTool(sdk.ToolDefinition):
    @classmethod
    def create(cls, conv_state=None):
        kinds = {"action_type": AddAction, "observation_type": AddObservation}
        return [cls(description="Adds.", executor=AddExecutor(), **kinds)]


sdk.register_tool("add", AddTool)
