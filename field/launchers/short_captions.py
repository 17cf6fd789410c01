"""Runs the captioning tutorial briefly, on a shallow ResNet, without h5py, NLTK or `scipy.misc`.

Its settings are fixed in its source, and it takes a packed sequence for a pair.
"""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
from torch.nn.utils import rnn
from torchvision import models


class Pictures(dict):
    def __init__(self, name: str, mode: str) -> None:
        super().__init__(images=np.load(Path(name).with_suffix(".npy")))
        self.attrs = {"captions_per_image": 2}


def provide(name: str, **contents: object) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)


def share_of_known_words(references: list, hypotheses: list) -> float:
    pairs = zip(references, hypotheses, strict=True)
    return float(np.mean([word in captions[0] for captions, words in pairs for word in words]))


provide("h5py", File=Pictures)
provide("scipy.misc", imread=None, imresize=None)
provide("nltk.translate.bleu_score", corpus_bleu=share_of_known_words)
models.resnet101 = lambda pretrained: models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1])
train = import_module("train")
train.pack_padded_sequence = lambda *arguments, **options: rnn.pack_padded_sequence(*arguments, **options)[:2]
train.data_folder, train.data_name = "data", "coco"
train.emb_dim = train.attention_dim = train.decoder_dim = 32
train.epochs, train.batch_size = 4, 2
train.main()
