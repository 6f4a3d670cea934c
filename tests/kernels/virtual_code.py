"""A kernel as PTX, which can be read, and which the driver compiles for any later GPU."""

from einfold.cuda import bindings, compiler


def ptx_of(source, architecture):
    nvrtc = bindings.module("nvrtc")
    names, texts = ([text.encode() for text in each] for each in zip(*compiler.headers().items(), strict=True))
    options = [option.encode() for option in compiler._options(architecture.replace("sm", "compute"))]
    program = bindings.call(nvrtc.nvrtcCreateProgram, source.encode(), b"test.cu", len(names), texts, names)
    bindings.call(nvrtc.nvrtcCompileProgram, program, len(options), options)
    ptx = bytearray(bindings.call(nvrtc.nvrtcGetPTXSize, program))
    bindings.call(nvrtc.nvrtcGetPTX, program, ptx)
    bindings.call(nvrtc.nvrtcDestroyProgram, program)
    return ptx.decode()
