"""Runs Rainbow on a drawn game in place of the Atari emulator, and without OpenCV and Plotly."""

import runpy
import sys
from types import SimpleNamespace

import numpy as np
from PIL import Image


def ignore(*arguments: object, **options: object) -> None:
    pass


class Game:
    """A bat under a falling ball. An episode lasts 50 of the agent's steps, each of which looks twice."""

    setInt = setFloat = setBool = loadROM = staticmethod(ignore)

    def __init__(self) -> None:
        self.reset_game()

    def reset_game(self) -> None:
        self.frame, self.looks, self.bat = 0, 0, 70

    def getMinimalActionSet(self) -> list[int]:
        return [0, 1, 2]

    def lives(self) -> int:
        return 1

    def game_over(self) -> bool:
        return self.looks > 100

    def act(self, action: int) -> int:
        self.frame += 1
        self.bat = (self.bat + (0, -2, 2)[action]) % 140
        return int(self.frame % 20 == 0 and abs(self.frame * 3 % 150 - self.bat) < 30)

    def getScreenRGB(self) -> np.ndarray:
        screen = np.full((210, 160, 3), 40, dtype=np.uint8)
        row, column = self.frame % 20 * 10, self.frame * 3 % 150
        screen[row : row + 8, column : column + 8] = 255
        screen[200:, self.bat : self.bat + 20] = 160
        return screen

    def getScreenGrayscale(self) -> np.ndarray:
        self.looks += 1
        return self.getScreenRGB()[:, :, 0]


def resize(screen: np.ndarray, size: tuple[int, int], interpolation: int) -> np.ndarray:
    return np.array(Image.fromarray(screen).resize(size, interpolation))


sys.modules["atari_py"] = SimpleNamespace(
    ALEInterface=Game, list_games=lambda: ["space_invaders"], get_game_path=str
)
sys.modules["cv2"] = SimpleNamespace(
    resize=resize, INTER_LINEAR=Image.Resampling.BILINEAR, destroyAllWindows=ignore
)
sys.modules["plotly"] = SimpleNamespace(offline=SimpleNamespace(plot=ignore))
sys.modules["plotly.graph_objs"] = SimpleNamespace(Scatter=ignore)
sys.modules["plotly.graph_objs.scatter"] = SimpleNamespace(Line=ignore)
runpy.run_path("main.py", run_name="__main__")
