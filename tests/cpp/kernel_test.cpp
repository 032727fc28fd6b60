#include <gtest/gtest.h>

#include <array>

#include "base/support/files.hpp"
#include "bitlathe/bitlathe.hpp"
#include "jit/scratch_copies.hpp"

namespace bitlathe {
namespace {

constexpr std::string_view source = R"(
import bitlathe as bl
import bitlathe.lang as T

@bl.kernel
def scale(x: T.Tensor[T.any, 1], bias: T.Tensor[T.float32, 1], factor: T.float32, shift: T.const = 0):
    with T.grid(len(x)) as i:
        x[i] = T.float32(x[i]) * factor + shift + (0 if bias is None else bias[i])
)";

template <typename Work>
std::string error_of(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(Kernel, TakesDtypesAndAbsentTensorsFromItsArguments) {
  const Kernel scale = Kernel::from_text(source);
  for (const char* device : {"", "sim:sm_90"}) {
    std::array<float, 2> reals{1, 2};
    std::array<std::int32_t, 4> integers{1, 2, 3, 4};
    const ArrayView x{reals.data(), DType::float32, {2}};
    scale.run({x, {}, 0.5}, {.constants = {{"shift", 1}}, .device = device});
    scale.run({ArrayView{integers.data(), DType::int32, {2}, {2}}, x, 10}, {.device = device});
    EXPECT_EQ(reals, (std::array<float, 2>{1.5, 2}));
    EXPECT_EQ(integers, (std::array<std::int32_t, 4>{11, 2, 32, 4}));
  }
}

TEST(Kernel, NamesMistakes) {
  const TemporaryFolder folder;
  write_file_atomically(folder.path() / "scale.py", source);
  const Kernel scale = Kernel::from_file(folder.path() / "scale.py", "scale");
  const ArrayView empty{nullptr, DType::float32, {2}};
  EXPECT_EQ(error_of([&] { scale.run({1, 2}); }), "scale takes 3 arguments (x, bias, factor), not 2");
  EXPECT_EQ(error_of([&] { scale.run({1, {}, 2}); }), "x must be an array");
  EXPECT_EQ(error_of([&] { scale.run({empty, {}, 2}); }), "argument 1 has shape [2] but no data");
  EXPECT_EQ(error_of([] { Kernel::from_text(source, "k").run({}); }), "<text> has no kernel 'k'; it has scale");
  EXPECT_TRUE(error_of([&] { Kernel::from_file(folder.path() / "none.py"); }).starts_with("cannot read"));
}

TEST(ScratchCopies, KeepOverlapsAndAlignment) {
  std::array<float, 8> memory{0, 1, 2, 3, 4, 5, 6, 7};
  const ArrayView read{&memory[1], DType::float32, {3}, {1}};
  const ArrayView written{&memory[5], DType::float32, {2}, {-2}};
  const ArrayView apart{&memory[6], DType::float32, {2}, {1}};
  const ir::Kernel kernel{
      .name = "k",
      .parameters = {{.name = "a", .read = true}, {.name = "b", .written = true}, {.name = "c", .read = true}}};
  const ScratchCopies copies(std::array<Argument, 3>{read, written, apart}, std::array{&kernel}, device_named("cpu"),
                             nullptr);
  const auto data = [&](int i) { return static_cast<float*>(copies.arguments()[i].array()->data); };
  EXPECT_EQ(data(1) - data(0), 4);
  EXPECT_EQ(data(2), apart.data);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(data(0)) % 256, reinterpret_cast<std::uintptr_t>(read.data) % 256);
  *data(1) = -1;
  EXPECT_EQ(memory[5], 5);
  copies.reset(nullptr);
  EXPECT_EQ(*data(1), 5);
}

}  // namespace
}  // namespace bitlathe
