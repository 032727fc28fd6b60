#include <gtest/gtest.h>

#include <atomic>

#include "bitlathe/bitlathe.hpp"
#include "runtime/queue/command_list.hpp"

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" [[gnu::weak]] int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, std::size_t),
                                                                       void (*)(const volatile void*));

namespace bitlathe {
namespace {

std::atomic<int> allocations = 0;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables): a hook has no state

int allocations_of(const std::function<void()>& work) {
  const int before = allocations;
  work();
  return allocations - before;
}

TEST(Replay, AllocatesNothingOnTheCpu) {
  if (__sanitizer_install_malloc_and_free_hooks == nullptr) GTEST_SKIP() << "AddressSanitizer does the counting";
  __sanitizer_install_malloc_and_free_hooks([](const volatile void*, std::size_t) { ++allocations; },
                                            [](const volatile void*) {});
  constexpr std::int64_t width = 64;
  std::vector<float> ones(2 * width * width, 1);
  const Weight gate_up = quantize({ones.data(), DType::float32, {2 * width, width}}, "int4");
  const Weight down = quantize({ones.data(), DType::float32, {width, width}}, "int4");
  for (const std::int64_t m : {1, 40}) {
    std::vector<float> values(3 * m * width, 1);
    const auto array = [&](int i) { return ArrayView{&values[i * m * width], DType::float32, {m, width}}; };
    const auto mlp = [&] {
      matmul(array(0), gate_up, array(1), {.activation = "relu", .gated = true});
      matmul(array(1), down, array(2), {.activations = Activations::int8, .residual = array(0)});
    };
    const Commands commands = Commands::record("cpu", mlp);
    const auto replay = [script = commands.list().as_recorded()] {
      for (const queue::Slice& slice : script->slices) slice.run(nullptr);
    };
    replay();  // each thread takes its scratch memory once
    EXPECT_EQ(allocations_of(replay), 0);
    EXPECT_FLOAT_EQ(values.back(), width * width * width + 1);
    EXPECT_GT(allocations_of(mlp), 0);
  }
}

}  // namespace
}  // namespace bitlathe
