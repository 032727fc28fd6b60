#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "compiler/codegen/codegen.hpp"
#include "compiler/ir/builder.hpp"
#include "compiler/ir/print.hpp"
#include "compiler/ir/verify.hpp"
#include "runtime/request.hpp"

namespace bitlathe {
namespace {

constexpr std::string_view sample = R"(import bitlathe as bl
import bitlathe.lang as T

def twice(value):
    return value + value

@bl.kernel
def sample(x: T.Dense[T.float32, 1], step: T.const = 2):
    assert x.shape[0] > 0
    with T.grid(1, threads=32):
        total = 0.0
        unused = x[0] * 3
        for i in range(0, 8, step):
            total += twice(x[i * 1 + 0]) if i > 2 else 1
        x[T.thread_index()] = total
)";

ir::Kernel lowered(std::string_view source, std::string_view target) {
  return Request{"", "", {}, {make_source("sample.py", source)}}.lowered(target_named(target));
}

TEST(Compiler, PrintsTheLoweredKernel) {
  EXPECT_EQ(ir::print(lowered(sample, "cuda:sm_80")), R"(kernel sample threads=32 cluster=1 shared=0
  parameter x(%x.0: global *float32, %x_extent0.1: int64, %x_stride0.2: int64) read written
  setup {
    %3: bool = less 0:i64, %x_extent0.1
    assert %3, %x_extent0.1
    yield 1:i64, 1:i64, 1:i64
  }
  body {
    %total.4: local *float32 = allocate<1>
    store %total.4, 0:f32
    for<2> 0:i32, 8:i32 (%i.5: int32) {
      %6: float32 = load %total.4
      %7: bool = less 2:i32, %i.5
      %8: local *float32 = allocate<1>
      if %7 {
        %9: global *float32 = offset %x.0, %i.5
        %10: float32 = load %9
        %11: float32 = add %10, %10
        store %8, %11
      } {
        store %8, 1:f32
      }
      %12: float32 = load %8
      %total.13: float32 = add %6, %12
      store %total.4, %total.13
    }
    %14: float32 = load %total.4
    %15: int32 = thread_index
    %16: global *float32 = offset %x.0, %15
    store %16, %14
  }
)");
}

TEST(Compiler, AMangledKernelCompilesOrIsRefused) {
  EXPECT_TRUE(rc::check([] {
    for (int attempt = 0; attempt < 10; ++attempt) {
      std::string source(sample);
      const auto place = [&] { return *rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, source.size())); };
      const std::string piece = source.substr(place(), *rc::gen::inRange(0, 12));
      source.replace(place(), *rc::gen::inRange(0, 6), piece);
      try {
        RC_ASSERT(codegen::source(lowered(source, "cpu:avx2"), target_named("cpu:avx2")).find("extern \"C\"") !=
                  std::string::npos);
      } catch (const Error& error) {
        RC_ASSERT(std::string_view(error.what()).starts_with("sample.py"));
      }
    }
  }));
}

TEST(Verifier, FindsWrongTypesAndValuesOutOfScope) {
  const auto verified = [](const std::function<void(ir::Builder&)>& fill) {
    ir::Kernel kernel;
    ir::Builder builder(kernel);
    kernel.body = builder.region([&] { fill(builder); });
    ir::verify(kernel);
  };
  const auto cell = [](ir::Builder& builder) { return builder.allocate({DType::int32, 1, ir::Space::local}, 1); };
  EXPECT_NO_THROW(
      verified([&](ir::Builder& builder) { builder.store(cell(builder), builder.integer(DType::int32, 1)); }));
  EXPECT_THROW(verified([&](ir::Builder& builder) { builder.store(cell(builder), builder.integer(DType::int64, 1)); }),
               Error);
  EXPECT_THROW(verified([&](ir::Builder& builder) { builder.store(cell(builder), builder.fresh({DType::int32})); }),
               Error);
}

}  // namespace
}  // namespace bitlathe
