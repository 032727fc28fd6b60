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

// The simulator, with one statement taken out of the matmuls or out of their pipelines.
class Without final : public Device {
 public:
  Without(Device& inner, std::string statement)
      : Device(inner.facts), inner_(&inner), statement_(std::move(statement)) {}

 private:
  // The files run in one scope, in place of their imports.
  std::unique_ptr<Executable> load(const Request& request) override {
    if (!request.module.starts_with("matmul.cuda")) return std::make_unique<Forwarder>(inner_->executable(request));
    const std::regex imports(R"(from bitlathe\.kernels\.(tiles\.pipeline|matmul\.cuda\.tma_ring) import.*)");
    lang::Program program;
    for (const std::string module : {"tiles.pipeline", "matmul.cuda.tma_ring", request.module.c_str()}) {
      SourceFile file = *lang::library_source(module);
      if (const std::size_t at = file.text.find(statement_); at != std::string::npos)
        file.text.replace(at, statement_.size(), "pass");
      program.push_back(make_source(file.name, std::regex_replace(file.text, imports, "")));
    }
    return std::make_unique<Forwarder>(inner_->executable({"", request.name, request.constants, program}));
  }

  Device* inner_;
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
  for (const auto& [name, statement] : std::vector<std::array<const char*, 2>>{
           {"sim:sm_80", "wait_for_copies(self.ahead - 1)"},
           {"sim:sm_80", "meet()"},
           {"sim:sm_90", "wait_for_phase(self.full[self.now[0]], self.phase[0])"}}) {
    multiply_on(device_named(name));
    Without device(device_named(name), statement);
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
