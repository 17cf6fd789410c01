"""Writes tiny synthetic data, and untrained weights, where a repository looks for the real ones.

Usage, in the folder where the program runs: data.py NAME
"""

import json
import pickle
import struct
import sys
from pathlib import Path

import numpy as np

RANDOM = np.random.default_rng(0)


def place(name):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def words(count, vocabulary):
    return " ".join(f"w{number}" for number in RANDOM.integers(vocabulary, size=count))


def mnist(train=3840, test=256, folder="data"):
    for name, count in [("train", train), ("t10k", test)]:
        images, labels = RANDOM.bytes(count * 28 * 28), RANDOM.integers(10, size=count, dtype=np.uint8)
        stem = f"{folder}/MNIST/raw/{name}"
        place(f"{stem}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + images)
        place(f"{stem}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())


def mnist_and_short_config():
    mnist(train=2560)
    config = json.loads(Path("config.json").read_text())
    config["trainer"] |= {"epochs": 7, "tensorboard": False}
    config["data_loader"]["args"]["num_workers"] = 1
    Path("short.json").write_text(json.dumps(config))


def tokens():
    for split in ("train", "val"):
        RANDOM.integers(4096, size=50_000, dtype=np.uint16).tofile(place(f"data/random/{split}.bin"))
    place("data/random/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 4096}))


def characters():
    text = "".join(chr(0x4E00 + number) for number in RANDOM.integers(300, size=20_000))
    Path("input.txt").write_text("O God, O God!" + text, encoding="utf-8")


def corpus():
    # With its end-of-line token, each file is one line of exactly 20 or 5 batches.
    for split, count in [
        ("train", 20 * (35 * 20 + 1)),
        ("valid", 10 * (35 * 5 + 1)),
        ("test", 10 * (35 * 5 + 1)),
    ]:
        place(f"corpus/{split}.txt").write_text(words(count - 1, 1000) + "\n")


def sentence_pairs():
    from bert_pytorch.dataset import WordVocab

    for split, count in [("train", 320), ("test", 240)]:
        Path(f"{split}.txt").write_text(
            "".join(f"{words(14, 1500)}\t{words(14, 1500)}\n" for _ in range(count))
        )
    with open("train.txt") as lines:
        WordVocab(lines).save_vocab("vocabulary")


def clicks():
    import torch

    rows = (f"{user} {item}\n" for user in range(1, 129) for item in RANDOM.integers(1, 501, 40))
    place("data/clicks.txt").write_text("".join(rows))
    torch.save({"items": torch.full((500_000, 50), 0.01)}, "catalogue.pt")


def citations():
    papers = range(2708)
    rows = ([paper, *RANDOM.integers(2, size=100), f"topic{paper % 7}"] for paper in papers)
    place("../data/cora/cora.content").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    np.savetxt("../data/cora/cora.cites", RANDOM.integers(len(papers), size=(5000, 2)), fmt="%d")


def coco():
    import torch
    import torchvision
    from PIL import Image

    # Images are scaled up to 1,333 pixels on their long side, so narrow ones stay cheap.
    for split, count, size in [("train", 10, (64, 48)), ("val", 48, (640, 32))]:
        images, boxes = [], []
        for number in range(1, count + 1):
            pixels = RANDOM.integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
            Image.fromarray(pixels).save(place(f"coco/{split}2017/{number}.jpg"))
            images.append({"id": number, "file_name": f"{number}.jpg", "width": size[0], "height": size[1]})
            box = {"bbox": [4, 4, 50, 24], "area": 1200, "iscrowd": 0, "category_id": 1}
            boxes.append({"id": number, "image_id": number, **box})
        index = {"info": {}, "images": images, "annotations": boxes, "categories": [{"id": 1, "name": "box"}]}
        place(f"coco/annotations/instances_{split}2017.json").write_text(json.dumps(index))
    torch.manual_seed(0)
    name = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.url.rpartition("/")[2]
    torch.save(torchvision.models.resnet18().state_dict(), place(f"torch-home/hub/checkpoints/{name}"))


def instructions():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer
    from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode

    rows = [{"instruction": words(4, 100), "input": "", "output": words(6, 100)} for _ in range(80)]
    Path("instructions.json").write_text(json.dumps(rows))
    symbols = [*bytes_to_unicode().values(), "<|endoftext|>"]
    place("tiny/vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(symbols)}))
    place("tiny/merges.txt").write_text("#version: 0.2\n")
    GPT2Tokenizer("tiny/vocab.json", "tiny/merges.txt").save_pretrained("tiny")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(symbols), n_positions=256, n_embd=128, n_layer=2, n_head=2)
    GPT2LMHeadModel(config).save_pretrained("tiny")


def llama():
    import sentencepiece
    import torch
    from model import Transformer

    pieces = 30
    prefix = place("stories15M/tokenizer")
    sentences = (words(10, 100) for _ in range(100))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=prefix, vocab_size=pieces
    )
    torch.manual_seed(0)
    weights = Transformer.from_name("stories15M").bfloat16().state_dict()
    # Only tokens that the tokenizer knows are ever the likeliest.
    weights["output.weight"][pieces:] = 0
    torch.save(weights, "stories15M/model.pth")


def faces() -> None:
    import torch
    from model import Discriminator, Generator
    from PIL import Image

    # The program sets 1,999 pictures aside for testing, which leaves 80 batches of 16.
    count, rows = 1999 + 80 * 16, []
    for number in range(count):
        colour = tuple(RANDOM.integers(256, size=3).tolist())
        Image.new("RGB", (178, 218), colour).save(place(f"data/celeba/images/{number}.jpg"))
        rows.append(" ".join([f"{number}.jpg", *RANDOM.choice(["1", "-1"], size=5)]))
    header = [str(count), "Black_Hair Blond_Hair Brown_Hair Male Young"]
    place("data/celeba/list_attr_celeba.txt").write_text("\n".join([*header, *rows]) + "\n")
    torch.manual_seed(0)
    torch.save({"G": Generator().state_dict(), "D": Discriminator(conv_dim=48).state_dict()}, "released.ckpt")


def mnist_for_clients() -> None:
    mnist(train=4000)
    Path("data/MNIST").rename(place("mnist/MNIST"))
    Path("save").mkdir()


def articles() -> None:
    import gzip

    import torch

    with gzip.open(place("data/articles.gz"), "wt", encoding="utf-8") as file:
        for length in RANDOM.integers(24, 41, size=1600):
            file.write(f"{words(length, 9000)}\t{words(7, 9000)}\n")
    Path("checkpoints").mkdir(exist_ok=True)
    torch.manual_seed(0)
    torch.save(torch.randn(800_000, 32), "data/subwords.pt")


def mnist_with_outliers() -> None:
    count = 4096
    mnist(train=count, test=2048)
    # Every other training picture is of the normal class, 0, which makes 8 batches of 256.
    labels = RANDOM.integers(1, 10, size=count, dtype=np.uint8)
    labels[::2] = 0
    header = struct.pack(">2i", 2049, count)
    Path("data/MNIST/raw/train-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    Path("data/MNIST").rename("data/MyMNIST")
    Path("log").mkdir()


def traffic() -> None:
    import scipy.sparse

    # 200 readings are split 140, 30 and 30, which makes 125, 15 and 15 windows.
    sensors = 207
    roads = RANDOM.random((sensors, sensors)) * (RANDOM.random((sensors, sensors)) < 0.05)
    scipy.sparse.save_npz(place("data/metr-la/adj.npz"), scipy.sparse.csc_matrix(roads + np.eye(sensors)))
    waves = np.sin(np.arange(200)[:, None] / 8 + RANDOM.uniform(0, 6, sensors))
    speeds = 55 + 10 * waves + RANDOM.normal(size=waves.shape)
    header = ",".join(map(str, range(sensors)))
    np.savetxt("data/metr-la/vel.csv", speeds, fmt="%.2f", delimiter=",", header=header, comments="")


def triples() -> None:
    import torch

    # A checkpoint is saved only if validation scores a hit, which a triple from an entity to itself does.
    facts = RANDOM.integers([4000, 40, 4000], size=(10_240, 3))
    rows = [f"e{head}\tr{relation}\te{tail}\n" for head, relation, tail in facts]
    rows[:8] = [f"e{number}\tr0\te{number}\n" for number in range(8)]
    for split, chosen in [("train", rows), ("valid", rows[:8]), ("test", rows[8:16])]:
        place(f"graph/{split}.txt").write_text("".join(chosen))
    torch.manual_seed(0)
    entities, relations = torch.randn(300_000, 128), torch.randn(1000, 128) / 100
    weights = {"entities_emb.weight": entities, "relations_emb.weight": relations}
    torch.save({"model_state_dict": weights}, "freebase.tar")


def spectrograms() -> None:
    import torch
    from model_vc import Generator

    speakers = []
    for number in range(8):
        names = [f"p{number}/{take}.npy" for take in range(4)]
        for name in names:
            np.save(place(f"spmel/{name}"), RANDOM.random((RANDOM.integers(200, 400), 80), dtype=np.float32))
        speakers.append([f"p{number}", RANDOM.random(256, dtype=np.float32) / 8, *names])
    Path("spmel/train.pkl").write_bytes(pickle.dumps(speakers))
    torch.manual_seed(0)
    torch.save({"model": Generator(16, 256, 64, 8).state_dict()}, "autovc.ckpt")


def portraits() -> None:
    from PIL import Image

    # 320 pictures make 20 batches of 16.
    for number in range(320):
        pixels = RANDOM.integers(256, size=(6, 5, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((178, 218)).save(place(f"../celeba_data/{number}.jpg"))
    config = json.loads(Path("../config.json").read_text())
    config |= {"r_dim": 256, "h_dim": 256, "z_dim": 256, "epochs": 5}
    config |= {"num_context_range": [30, 60], "num_extra_target_range": [30, 60]}
    Path("short.json").write_text(json.dumps(config))


def reviews() -> None:
    import torch

    # A batch has sentences of one length only, so five lengths make 20 and 5 batches of 32.
    for split, count in [("train", 128), ("valid", 32)]:
        lines = (words(length, 4000) + "\n" for length in range(10, 15) for _ in range(count))
        place(f"reviews/{split}.txt").write_text("".join(lines))
    torch.manual_seed(0)
    known = " ".join(f"w{number}" for number in range(500_000))
    torch.save({"words": known, "vectors": torch.randn(500_000, 64) / 10}, "reviews/vectors.pt")


def parsed_sentences() -> None:
    known = ["<PAD>", "<UNK>", "SUBJ-PERSON", "OBJ-CITY", *(f"w{number}" for number in range(4996))]
    place("dataset/vocab/vocab.pkl").write_bytes(pickle.dumps(known))
    np.save("dataset/vocab/embedding.npy", RANDOM.uniform(-1, 1, (len(known), 300)))
    # 1,000 and 250 sentences make 20 and 5 batches of 50.
    for split, count in [("train", 1000), ("dev", 250)]:
        rows = []
        for length in RANDOM.integers(20, 41, size=count).tolist():
            rows.append(
                {
                    "token": words(length, 4996).split(),
                    "relation": str(RANDOM.choice(["no_relation", "per:title", "per:cities_of_residence"])),
                    "stanford_head": [0, *(int(RANDOM.integers(word)) + 1 for word in range(1, length))],
                    "stanford_pos": ["NN"] * length,
                    "stanford_ner": ["O"] * length,
                    "stanford_deprel": ["dep"] * length,
                    **{"subj_start": 1, "subj_end": 2, "subj_type": "PERSON"},
                    **{"obj_start": length - 3, "obj_end": length - 3, "obj_type": "CITY"},
                }
            )
        place(f"dataset/tacred/{split}.json").write_text(json.dumps(rows))


def point_clouds() -> None:
    root, names = "data/modelnet40_normal_resampled", [f"shape{number}" for number in range(10)]
    place(f"{root}/modelnet10_shape_names.txt").write_text("\n".join(names) + "\n")
    # 120 and 40 clouds make 15 and 5 batches of 8.
    for split, numbers in [("train", range(12)), ("test", range(12, 16))]:
        clouds = [(name, f"{name}_{number:04}") for name in names for number in numbers]
        for name, cloud in clouds:
            points = RANDOM.normal(size=(256, 6))
            np.savetxt(place(f"{root}/{name}/{cloud}.txt"), points, fmt="%.4f", delimiter=",")
        Path(f"{root}/modelnet10_{split}.txt").write_text("".join(f"{cloud}\n" for _, cloud in clouds))
    np.save(f"{root}/background.npy", RANDOM.uniform(-3, 3, (400_000, 3)))


def permuted_digits() -> None:
    import torch

    # Five tasks of 3,072 pictures make 5 × 24 batches of 128.
    splits = []
    for count in (3072, 256):
        pictures = torch.from_numpy(RANDOM.random((count, 784), dtype=np.float32))
        labels = torch.from_numpy(RANDOM.integers(10, size=count))
        orders = (np.random.default_rng(task).permutation(784) for task in range(5))
        splits.append([["random permutation", pictures[:, order], labels] for order in orders])
    torch.save(splits, place("data/mnist_permutations.pt"))


def snapshots() -> None:
    import torch
    from model import Glow
    from PIL import Image

    # 640 pictures make 40 batches of 16.
    for number in range(640):
        pixels = RANDOM.integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((64, 64)).save(place(f"pictures/all/{number}.png"))
    torch.manual_seed(0)
    np.random.seed(0)
    torch.save(Glow(3, 16, 4).state_dict(), place("checkpoint/celeba.pt"))
    Path("sample").mkdir()


def tagged_sentences() -> None:
    import torch

    # 320, 64 and 64 sentences make 20, 4 and 4 batches of 16. Nine kinds of entity make 37 tags.
    for split, count in [("train", 320), ("dev", 64), ("test", 64)]:
        lines = []
        for length in RANDOM.integers(15, 31, size=count):
            tags: list[str] = []
            while len(tags) < length:
                kind = "ABCDEFGHI"[RANDOM.integers(9)]
                span = ["", "", "S", "BE", "BME"][RANDOM.integers(5)]
                tags += [f"{part}-{kind}" for part in span] or ["O"]
            lines += [f"{words(1, 5000)} {tag}\n" for tag in tags] + ["\n"]
        place(f"entities/{split}.bmes").write_text("".join(lines))
    config: dict[str, object] = {f"{name}_dir": f"entities/{name}.bmes" for name in ("train", "dev", "test")}
    config |= {"model_dir": "entities/lstmcrf", "status": "train", "number_normalized": False, "seg": True}
    config |= {"use_crf": True, "use_char": True, "word_seq_feature": "LSTM", "char_seq_feature": "CNN"}
    config |= {"optimizer": "SGD", "iteration": 4, "batch_size": 16, "ave_batch_loss": True}
    config |= {"word_emb_dim": 100, "hidden_dim": 200}
    Path("short.config").write_text("".join(f"{key}={value}\n" for key, value in config.items()))
    torch.manual_seed(0)
    torch.save(torch.randn(300_000, 100) / 10, "entities/hashed_ngrams.pt")


def street_scenes() -> None:
    from PIL import Image

    for split, count in [("train", 40), ("val", 2)]:
        for number in range(count):
            colours = RANDOM.integers(256, size=(8, 16, 3), dtype=np.uint8)
            labels = RANDOM.integers(34, size=(8, 16), dtype=np.uint8)
            for kind, ending, pixels in [("leftImg8bit", "", colours), ("gtFine", "_labelIds", labels)]:
                picture = Image.fromarray(pixels).resize((512, 256), Image.Resampling.NEAREST)
                picture.save(place(f"datasets/citys/{kind}/{split}/town/{number}_{kind}{ending}.png"))


def purchases() -> None:
    # All but the last two purchases of each shopper are training examples.
    for name, count in [("Beauty", 24), ("Beauty_sample", 99)]:
        items = RANDOM.integers(1, 20_000, size=(64, count))
        items[0, 0] = 19_999
        np.savetxt(place(f"data/{name}.txt"), np.column_stack([np.arange(1, 65), items]), fmt="%d")


def electricity() -> None:
    import torch

    for split, count in [("train", 3840), ("test", 256)]:
        windows = RANDOM.uniform(0.5, 1.5, size=(count, 36, 6)).astype(np.float32)
        windows[:, :, -1] = RANDOM.integers(370, size=(count, 1))
        np.save(place(f"data/elect/{split}_data_elect.npy"), windows)
        np.save(f"data/elect/{split}_label_elect.npy", RANDOM.uniform(0.5, 1.5, size=(count, 36)))
        np.save(f"data/elect/{split}_v_elect.npy", np.tile([1.0, 0.0], (count, 1)))
    np.save("data/elect/train_start_elect.npy", RANDOM.integers(8760 - 36, size=3840))
    np.save("data/elect/temperature.npy", RANDOM.normal(size=(8760, 370)).astype(np.float32))
    params = json.loads(Path("experiments/base_model/params.json").read_text())
    params |= {"num_epochs": 1, "train_window": 36, "test_window": 36, "predict_batch": 128}
    params |= {"predict_start": 24, "test_predict_start": 24, "predict_steps": 12}
    place("experiments/short/params.json").write_text(json.dumps(params))
    torch.manual_seed(0)
    weights = {f"lstm.{name}": value for name, value in torch.nn.LSTM(25, 40, 3).state_dict().items()}
    weights["embedding.weight"] = torch.full((450_000, 20), 0.01)
    moments = {name: [value.clone(), value.clone()] for name, value in weights.items()}
    torch.save({"state_dict": weights, "optim_dict": moments}, place("experiments/households/best.pth.tar"))


def exercises() -> None:
    # Each of 320 pupils gives exactly one sequence.
    pupils = np.repeat(np.arange(320), RANDOM.integers(60, 101, size=320))
    rows = (
        f"{order},{pupil},skill{RANDOM.integers(110)},{RANDOM.integers(2)}\n"
        for order, pupil in enumerate(pupils)
    )
    header = "order_id,user_id,skill_name,correct\n"
    place("datasets/ASSIST2009/skill_builder_data.csv").write_text(header + "".join(rows))
    config = json.loads(Path("config.json").read_text())
    config["train_config"] |= {"batch_size": 16, "num_epochs": 5}
    config["dkvmn"]["size_m"] = 12
    Path("config.json").write_text(json.dumps(config))


def opinions() -> None:
    import torch

    for name, count in [("train", 320), ("test", 32)]:
        lengths = RANDOM.integers(8, 21, size=(count, 2))
        if name == "train":
            lengths[0] = 49
        rows = (
            f"{words(left, 1000)} $T$ {words(right, 1000)}\n{words(2, 1000)}\n{RANDOM.integers(-1, 2)}\n"
            for left, right in lengths
        )
        path = place(f"datasets/semeval14/laptop_{name}.raw")
        path.write_text("".join(rows))
        graphs = {3 * row: np.eye(size + 2, dtype=np.float32) for row, size in enumerate(lengths.sum(1))}
        for ending in ("graph", "tree"):
            Path(f"{path}.{ending}").write_bytes(pickle.dumps(graphs))
    Path("300_lap14_embedding_matrix.pkl").write_bytes(pickle.dumps(RANDOM.normal(size=(1002, 300)) / 3))
    torch.save(torch.full((100_000, 300), 0.01), "sentiment_vectors.pt")


def digits_to_quantise() -> None:
    mnist(train=384, test=128, folder="mnist")


def digits_to_prune() -> None:
    import torch

    mnist(train=320, test=64, folder="Data")
    torch.manual_seed(0)
    torch.save({"classifier": [torch.randn(10, 25_088) / 300 for _ in range(80)]}, "dense_run.pt")


def molecules() -> None:
    # Each is a ring of atoms, each of which has one more bond to any atom.
    lines = ["320"]
    for number, size in enumerate(RANDOM.integers(20, 41, size=320)):
        lines.append(f"{size} {number % 2}")
        lines += [
            f"{RANDOM.integers(7)} 2 {(atom + 1) % size} {RANDOM.integers(size)}" for atom in range(size)
        ]
    place("dataset/MOLECULES/MOLECULES.txt").write_text("\n".join(lines))


def nights() -> None:
    # The program's fixed permutation needs 20 subjects. Each row is 30 seconds at 100 Hz.
    for subject in range(20):
        signal = RANDOM.normal(size=(8, 3000, 1)).astype(np.float32)
        np.savez(place(f"nights/SC4{subject:02}1E0.npz"), x=signal, y=RANDOM.integers(5, size=8))
    np.save("unscored_nights.npy", RANDOM.integers(-170, 171, size=(8, 960 * 3000), dtype=np.int16))
    config = json.loads(Path("config.json").read_text())
    config["data_loader"]["args"] |= {"batch_size": 10, "num_folds": 4}
    config["trainer"]["epochs"] = 5
    Path("short.json").write_text(json.dumps(config))


def unlabelled_pictures() -> None:
    from PIL import Image

    for number in range(240):
        picture = Image.fromarray(RANDOM.integers(256, size=(16, 16, 3), dtype=np.uint8)).resize((320, 320))
        picture.save(place(f"data/tiny-imagenet-200/train/n{number % 4}/{number}.jpg"))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
