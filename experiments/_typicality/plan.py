"""The sizes of the typicality study."""

from dataclasses import dataclass

PRIOR_SD = 0.2
STEPS_PER_TRAJECTORY = 20
# Keeps the NLL finite where a bad draw's probabilities underflow.
LEAST_PROB = 1e-30

PICTURE_NOISE = 0.1
PICTURE_BETA = 0.5


@dataclass(frozen=True)
class Preset:
    """Chains are counted in trajectories. Each warms up for as long as it then samples."""

    name: str
    minutes: int
    num_test: int
    epochs: int
    betas: tuple[float, ...]
    num_samples: int
    num_draws: int
    picture_side: int
    channels: int
    picture_steps: int
    picture_samples: int


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(
            name="quick",
            minutes=8,
            num_test=2_000,
            epochs=3,
            betas=(0.1, 0.25, 0.5, 1.0, 2.0),
            num_samples=20,
            num_draws=5,
            picture_side=64,
            channels=24,
            picture_steps=2_000,
            picture_samples=150,
        ),
        Preset(
            name="full",
            minutes=90,
            num_test=10_000,
            epochs=8,
            betas=(0.05, 0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0),
            num_samples=300,
            num_draws=20,
            picture_side=128,
            channels=48,
            picture_steps=10_000,
            picture_samples=600,
        ),
    )
}
