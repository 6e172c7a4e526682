"""Caffe's separate programs, as subcommands that take the same arguments."""

import click

from netrun.cli.tools import databases, nets

COMMANDS: dict[str, click.Command] = {
    str(command.name): command
    for command in (
        databases.convert_imageset,
        databases.compute_image_mean,
        databases.convert_mnist_data,
        databases.convert_cifar_data,
        databases.extract_features,
        nets.upgrade_net_proto_text,
        nets.upgrade_net_proto_binary,
        nets.upgrade_solver_proto_text,
        nets.draw_net,
    )
}
