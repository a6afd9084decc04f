"""Which files are sound, and which of those can be read."""

from __future__ import annotations

import re

from taskdata.errors import DataError

_READ = """
    .wav .wave .bwf .rf64 .bw64 .w64 .flac .mp3 .mp2 .mpga .ogg .oga .opus .spx .aif .aifc .aiff
    .au .snd .caf .sph .nist .wv1 .wv2 .voc .avr .paf .pvf .ircam .sf .8svx .svx .wve
    .aac .adts .m4a .m4b .3ga .mka .weba .wma
"""
# These are samples too, so that they are reported as broken and do not vanish.
_NOT_READ = ".amr .awb .ape .wv .tta .tak .mpc .shn .ac3 .eac3 .dts .dsf .dff .ra .pcm .ulaw .alaw"
EXTENSIONS = frozenset((_READ + _NOT_READ).split())

_NAMES = {
    rb"#!AMR": "AMR",
    rb"MAC ": "Monkey's Audio",
    rb"wvpk": "WavPack",
    rb"TTA1": "True Audio",
    rb"tBaK": "TAK",
    rb"MPCK|MP\+": "Musepack",
    rb"ajkg": "Shorten",
    rb"\x0b\x77": "AC-3",
    rb"\x7f\xfe\x80\x01": "DTS",
    rb"DSD |FRM8": "DSD",
    rb"\.ra\xfd|\.RMF": "RealAudio",
}
_MAGICS = [(re.compile(magic), name) for magic, name in _NAMES.items()]
NO_HEADER = "it has no known header. Bare samples, as in .pcm, have to be converted to WAV or FLAC"


def refuse_if_not_read(head: bytes) -> None:
    for name in (name for magic, name in _MAGICS if magic.match(head)):
        raise DataError(
            f"cannot decode it as audio: it is {name}, which has to be converted to WAV or FLAC"
        )
