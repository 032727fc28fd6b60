#include <gtest/gtest.h>

#include <regex>

#include "bitlathe/bitlathe.hpp"
#include "ops/matmul/matmul.hpp"

namespace bitlathe {
namespace {

class Forwarder final : public Executable {
 public:
  explicit Forwarder(const Executable& inner) : Executable(inner.kernel(), "cpu"), inner_(&inner) {}

 private:
  void start(BoundLaunch& launch, Stream stream) const override { inner_->run(launch.arguments, stream); }

  const Executable* inner_;
};

// The simulator, with one statement taken out of a file of the library.
class Without final : public Device {
 public:
  Without(Device& inner, std::string module, std::string statement)
      : Device(inner.facts), inner_(&inner), module_(std::move(module)), statement_(std::move(statement)) {}

 private:
  std::unique_ptr<Executable> load(const Request& request) override {
    if (request.module != module_) return std::make_unique<Forwarder>(inner_->executable(request));
    SourceFile file = *lang::library_source(module_);
    file.text.replace(file.text.find(statement_), statement_.size(), "pass");
    return std::make_unique<Forwarder>(
        inner_->executable({"", request.name, request.constants, {make_source(file.name, file.text)}}));
  }

  Device* inner_;
  std::string module_;
  std::string statement_;
};

void multiply_on(Device& device) {
  constexpr std::int64_t tokens = 8;
  constexpr std::int64_t rows = 32;
  constexpr std::int64_t columns = 512;
  std::vector<std::uint8_t> codes(rows * columns);
  std::vector<std::uint16_t> x(tokens * columns);
  std::vector<float> y(tokens * rows);
  const Weight plain = Weight::from_codes({codes.data(), DType::uint8, {rows, columns}}, "int4", {});
  matmul({x.data(), DType::float16, {tokens, columns}}, packed_on(device, source_of(plain)),
         ArrayView{y.data(), DType::float32, {tokens, rows}});
}

TEST(Simulator, NamesBothLinesWhenALibraryKernelLosesABarrierOrAWait) {
  const std::regex both(R"(^kernels/\S+\.py:\d+:\d+: race[^]*\nkernels/\S+\.py:\d+:\d+: the other is here[^]*)");
  for (const auto& [name, module, statement] : std::vector<std::array<const char*, 3>>{
           {"sim:sm_80", "matmul.cuda.cp_async", "wait_for_copies(ahead - 1)"},
           {"sim:sm_80", "matmul.cuda.cp_async", "T.barrier() if plan.warps_n > 1 else T.sync_warp()"},
           {"sim:sm_90", "matmul.cuda.tma", "wait_for_phase(ring.full[slot], phase)"}}) {
    multiply_on(device_named(name));
    Without device(device_named(name), module, statement);
    try {
      multiply_on(device);
      ADD_FAILURE() << "nothing is reported without " << statement;
    } catch (const Error& error) {
      EXPECT_TRUE(std::regex_match(error.what(), both)) << error.what();
    }
  }
}

}  // namespace
}  // namespace bitlathe
