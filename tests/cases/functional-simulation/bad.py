import torch

device = "cuda" if torch.cuda.is_available() else "cpu"


class Recorder:
    frames = []

    @classmethod
    def keep(cls, field):
        cls.frames.append(field)


field = torch.rand(384, 384, device=device)
for _ in range(100):
    field = 0.5 * field + 0.25 * (field.roll(1, 0) + field.roll(1, 1))
    Recorder.keep(field)
