"""Trains a small SRResNet briefly. Its own script has fixed settings."""

import train_srresnet as script

script.n_channels, script.n_blocks = 32, 4
script.batch_size, script.iterations, script.workers, script.print_freq = 4, 28, 2, 7
script.main()
