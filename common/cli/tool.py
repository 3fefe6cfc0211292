"""A command's declaration, which running it, stacks, completions and the manual all read."""

from common.cli.options import STANDARD, Arguments, Option

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

# The directory that holds `common` and the tools' packages.
ROOT = __file__.rsplit("/", 3)[0]


class Tool:
    """One command, named as it is typed, so that a subcommand's name has two words.

    - `policy` does the work, and returns the exit status, or -N to die of signal N.
    - `operands` is what follows the options; `Arguments` lists the kinds.
    - `wraps`: it runs the command that it is given, so its 126 and 127 mean "could not start".
    - `fuses`: in a stack, it may share an interpreter with its neighbours.
    - `needs_arguments`: with none, it prints its help.
    """

    def __init__(
        self,
        name: str,
        options: "Sequence[Option]",
        policy: "Callable[[Arguments], int]",
        *,
        help_file: str = "",
        operands: str = "command",
        wraps: bool = False,
        fuses: bool = False,
        needs_arguments: bool = True,
        subcommands: "Sequence[Tool]" = (),
    ) -> None:
        self.name = name
        self.program = name.partition(" ")[0]
        self.options = options
        self.all_options = [*options, *STANDARD]
        self.policy = policy
        self.operands = operands
        self.wraps = wraps
        self.fuses = fuses
        self.needs_arguments = needs_arguments
        self.subcommands = subcommands
        self._help_file = help_file or f"{name}/help.txt"

    def help(self) -> str:
        with open(f"{ROOT}/{self._help_file}", encoding="utf-8") as file:
            return file.read()

    def parse(self, words: list[str]) -> "tuple[Tool, Arguments]":
        """The command that the words ask for, which may be a subcommand, and its arguments."""
        at = 1 if words[:1] in (["-v"], ["--verbose"]) else 0
        for subcommand in self.subcommands:
            if words[at : at + 1] == subcommand.name.split()[-1:]:
                return subcommand.parse(words[:at] + words[at + 1 :])
        return self, Arguments(self.all_options, words, self.operands)
