"""Makes the compiler write C++ whose norms are off by a hundredth."""


def install():
    from torch._inductor import config
    from torch._inductor.codegen import cpp

    config.fx_graph_cache = False  # it must neither find the right code nor leave this for other tests
    cpp.CppOverrides.rsqrt = staticmethod(lambda value: f"1.01f / std::sqrt({value})")
    cpp.CppVecOverrides.rsqrt = staticmethod(lambda value: f"{value}.rsqrt() * decltype({value})(1.01f)")
