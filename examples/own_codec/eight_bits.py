import numpy as np

from fedplat import parts


class EightBits(parts.Codec):
    """Sends one scale, and then each value as a whole number from -levels to levels."""

    levels: int = 127

    def encode(self, update, context):
        scale = np.float32(np.abs(update).max() / self.levels or 1)
        return scale.tobytes() + np.round(update / scale).astype(np.int8).tobytes()

    def decode(self, message, context):
        scale = np.frombuffer(message[:4], np.float32)
        return scale * np.frombuffer(message[4:], np.int8)
