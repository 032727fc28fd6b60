#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "base/support/files.hpp"
#include "base/types/array_view.hpp"
#include "base/types/bit_stream.hpp"
#include "bitlathe/bitlathe.hpp"

namespace bitlathe {
namespace {

std::vector<float> values_of(const Weight& w) {
  const Array values = w.dequantize();
  const auto* first = static_cast<const float*>(values.view.data);
  return {first, first + element_count(w.shape())};
}

Weight wavy(const Shape& shape, std::string_view format) {
  std::vector<float> values(element_count(shape));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  return quantize({values.data(), DType::float32, shape}, format, usual_group_size, nullptr, true);
}

RC_GTEST_PROP(BitStream, FieldsComeBackFromExactlyTheirBytes, (std::vector<Code> fields)) {
  const int bits = *rc::gen::element(1, 2, 3, 4, 5, 6, 7, 8, 16);
  fields.push_back(0xFFFF);
  for (Code& field : fields) field &= (1 << bits) - 1;
  std::vector<std::byte> stream((fields.size() * bits + 7) / 8);
  std::vector<Code> read(fields.size());
  write_fields(stream.data(), bits, fields);
  read_fields(stream.data(), bits, read);
  RC_ASSERT(read == fields);
}

TEST(Checkpoint, ShardsAreSavedLoadedAndJoined) {
  const TemporaryFolder folder;
  for (const char* format : {"uint3", "nvfp4", "bfloat16"}) {
    const Weight w = wavy({38, 200}, format);
    save(folder.path() / "model.safetensors",
         {{"a", w.shard(0, 0, 2)}, {"b", w.shard(0, 1, 2)}, {"c", w.shard(1, 1, 2)}});
    const Tensors loaded = load(folder.path());
    const std::vector<float> whole = values_of(w);
    EXPECT_EQ(values_of(concat(std::vector{std::get<Weight>(loaded.at("a")), std::get<Weight>(loaded.at("b"))})),
              whole);
    EXPECT_TRUE(std::ranges::equal(std::span(values_of(std::get<Weight>(loaded.at("c"))).data(), 100),
                                   std::span(whole).subspan(100, 100)));
  }
}

TEST(Checkpoint, EachChangedByteLoadsOrIsRefused) {
  const TemporaryFolder folder;
  const std::filesystem::path path = folder.path() / "w";
  save(path, {{"w", wavy({2, 16}, "uint4")}});
  const std::string bytes = read_file(path, 1 << 20);
  std::size_t refused = 0;
  for (std::size_t place = 0; place < bytes.size(); ++place) {
    if (bytes[place] == ' ') continue;
    std::string changed = bytes;
    ++changed[place];
    write_file_atomically(path, changed);
    try {
      EXPECT_FALSE(load(path).empty());
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 200U);
}

TEST(Checkpoint, WeightsWithinLimitsAreRecordedAndRebound) {
  const TemporaryFolder folder;
  const Weight matrix = wavy({32, 32}, "int4");
  const Weight stack = wavy({8, 32, 32}, "int4");
  save(folder.path() / "w", {{"matrix", matrix}, {"stack", stack}});
  const Tensors moving = load(folder.path() / "w", "cpu", {.memory = stack.nbytes() / 2});
  EXPECT_EQ(std::get<Weight>(moving.at("stack")).tier(), Tier::disk);

  std::vector<std::vector<float>> rows(5, std::vector<float>(32));
  rows[1] = values_of(wavy({1, 32}, "int8"));
  const auto row = [&](int i) { return ArrayView{rows[i].data(), DType::float32, {1, 32}}; };
  std::int32_t id = 5;
  const auto layers = [&](int x, const Weight& first, const Weight& second, int y) {
    matmul(row(x), first, row(2));
    experts(row(2), second, {&id, DType::int32, {1, 1}}, {rows[y].data(), DType::float32, {1, 1, 32}});
  };
  const Commands commands = Commands::record(
      "cpu", [&] { layers(0, std::get<Weight>(moving.at("matrix")), std::get<Weight>(moving.at("stack")), 3); });
  trace(folder.path() / "trace.json", [&] { commands.submit({.bind = {{row(0), row(1)}}}).wait(); });
  layers(1, matrix, stack, 4);
  EXPECT_EQ(rows[3], rows[4]);
  EXPECT_NE(rows[3], rows[0]);
  EXPECT_NE(read_file(folder.path() / "trace.json", 1 << 20).find("stack[5]"), std::string::npos);
}

TEST(Experts, AOneHotXPicksColumns) {
  const Weight w = wavy({3, 20, 32}, "int4");
  const std::vector<float> values = values_of(w);
  std::vector<float> x(32);
  x[7] = 1;
  std::vector<std::int32_t> ids{2, 0};
  std::vector<float> factors{1, -2};
  for (const char* device : {"cpu", "sim:sm_90"}) {
    std::vector<float> y(20);
    experts({x.data(), DType::float32, {1, 32}}, w.to(device), {ids.data(), DType::int32, {1, 2}},
            {y.data(), DType::float32, {1, 20}},
            {.routing_weights = ArrayView{factors.data(), DType::float32, {1, 2}}});
    for (std::size_t row = 0; row < 20; ++row)
      EXPECT_NEAR(y[row], values[(40 + row) * 32 + 7] - 2 * values[row * 32 + 7], 1e-6);
  }
}

}  // namespace
}  // namespace bitlathe
