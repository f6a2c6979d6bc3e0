"""From files to pixels and samples. The content decides the format, never the name."""

from mmproj.media.audio.reading import AudioSource, load_audio
from mmproj.media.documents import pages_of
from mmproj.media.image.reading import ImageSource, load_image
from mmproj.media.parts import Page, TimeRange
from mmproj.media.video.reading import Video, VideoSource, load_video

__all__ = [
    "AudioSource", "ImageSource", "Page", "TimeRange", "Video", "VideoSource", "load_audio", "load_image", "load_video",
    "pages_of",
]  # fmt: skip
