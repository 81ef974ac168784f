"""Runs under the OpenHands environment's Python: a scripted agent in the manual's example. Prints what it saw."""

import json
import sys

from openhands.sdk import Action, Agent, Observation, Tool, ToolDefinition
from openhands.sdk.llm import Message, MessageToolCall, TextContent
from openhands.sdk.testing import TestLLM
from openhands.sdk.tool import ToolExecutor, register_tool
from openhands.sdk.workspace import BaseWorkspace

import gitfs
from gitfs.integrations.openhands import GitfsWorkspace
from tests.integrations.support import FIX, run_example


class ShellAction(Action):
    command: str


class ShellObservation(Observation):
    pass


class Shell(ToolExecutor):
    def __init__(self, workspace):
        self.workspace = workspace

    def __call__(self, action, conversation=None):
        return ShellObservation.from_text(self.workspace.execute_command(action.command).stdout)


class ShellTool(ToolDefinition[ShellAction, ShellObservation]):
    @classmethod
    def create(cls, conv_state):
        kinds = {"action_type": ShellAction, "observation_type": ShellObservation}
        return [cls(description="Runs a command", executor=Shell(conv_state.workspace), **kinds)]


def main(row):
    register_tool(ShellTool.name, ShellTool)
    call = MessageToolCall(id="1", name=ShellTool.name, arguments=json.dumps({"command": FIX}), origin="completion")
    script = [
        Message(role="assistant", content=[TextContent(text="")], tool_calls=[call]),
        Message(role="assistant", content=[TextContent(text="Done")]),
    ]
    agent = Agent(llm=TestLLM.from_messages(script), tools=[Tool(name=ShellTool.name)])
    seen = {"patch": run_example("trainers.md", "OpenHands SDK", agent=agent, row=row)["patch"].decode()}
    with GitfsWorkspace.mount(row["repo"], row["base_commit"], history="tip") as workspace:
        restored = BaseWorkspace.model_validate_json(workspace.model_dump_json())
        seen["restored"] = restored.sandbox.id == workspace.sandbox.id
        workspace.execute_command(FIX)
        seen["changes"] = [str(change.path) for change in workspace.git_changes(".")]
    workspace.close()
    print(json.dumps(seen | {"left": len(gitfs.Client().sandboxes())}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
