"""`netrun completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.option(
    "--program",
    type=click.Choice(["netrun", "caffe"]),
    default="netrun",
    show_default=True,
    help="The name under which you call netrun.",
)
@click.pass_context
def completion(ctx: click.Context, shell: str, program: str) -> None:
    """Print the script that lets a shell complete commands and flags.

    \b
    Examples:
      netrun completion bash >> ~/.bashrc
      netrun completion zsh >> ~/.zshrc
      netrun completion fish > ~/.config/fish/completions/netrun.fish
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(
        script(ctx.find_root().command, {}, program, f"_{program.upper()}_COMPLETE").source()
    )
