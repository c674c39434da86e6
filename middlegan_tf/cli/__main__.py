from middlegan_tf.cli.commands import app

app(prog_name="middlegan")
