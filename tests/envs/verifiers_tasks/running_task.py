"""A reward and a tool that both run the model's text as a shell command."""

import subprocess

import verifiers.v1 as vf

__all__ = ["Commands"]


class Shell(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def execute(self, command: str) -> str:
        """Runs a command."""
        return subprocess.getoutput(command)


class Options(vf.TaskConfig):
    tool: vf.ToolsetConfig | None = None


class Command(vf.Task[vf.TaskData, vf.State, Options]):
    @classmethod
    def toolsets(cls, config):
        return [Shell(config.tool)] if config.tool else []

    @vf.reward
    async def succeeds(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        await runtime.write("command.sh", trace.last_reply.encode())
        return float((await runtime.run(["sh", "command.sh"], {})).exit_code == 0)


class Settings(vf.TasksetConfig):
    task: Options = Options()
    image: str | None = None


class Commands(vf.Taskset[Command, Settings]):
    def load(self):
        return [
            Command(vf.TaskData(prompt="a command?", image=self.config.image), self.config.task)
        ]


if __name__ == "__main__":
    Shell.run()
