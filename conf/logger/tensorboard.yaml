# The same in RUN/tensorboard/. Needs the extra neuromtl[tensorboard].
name: tensorboard
