#include "base/support/text.hpp"
#include "base/types/format.hpp"
#include "cli/json.hpp"
#include "runtime/backends/cuda/cuda.hpp"
#include "runtime/backends/opencl/opencl.hpp"
#include "runtime/bundle/file.hpp"
#include "runtime/bundle/payloads.hpp"
#include "runtime/cache.hpp"
#include "runtime/hardware/cuda_driver.hpp"
#include "runtime/hardware/hip_runtime.hpp"

namespace bitlathe::cli {
namespace {

std::string refusal_of(const std::filesystem::path& payload) try {
  const std::vector<bundle::PublicKey> trusted = bundle::trusted_keys();
  if (!payload.empty()) const bundle::File checked(payload, trusted);
  return "";
} catch (const Error& error) {
  return text("; but no payload is used: {}", error.what());
}

Json describe(const Device& device) {
  const Device::Facts& facts = device.facts;
  return {
      {"name", facts.name}, {"model", facts.model}, {"target", facts.target.name}, {"processors", facts.processors}};
}

std::string words(const Json& list) {
  return join(list, " ", [](const Json& item) { return item.get<std::string>(); });
}

}  // namespace

void info(const InfoOptions& options) {
  Json report{{"version", BITLATHE_VERSION},
              {"devices", Json::array({describe(device_named("cpu"))})},
              {"missing", Json::array()}};
  const auto attempt = [&](const auto& find) {
    try {
      find();
    } catch (const Error& error) {
      report["missing"].push_back(error.what());
    }
  };
  attempt([&] {
    report["cuda_driver"] = cuda::driver_version();
    for (int ordinal = 0; ordinal < cuda::device_count(); ++ordinal)
      report["devices"].push_back(describe(device_named(text("cuda:{}", ordinal))));
  });
  attempt([&] {
    report["cuda_compiler"] = cuda::compiler_description();
    for (const Json& device : report["devices"]) {
      const Device::Facts& facts = device_named(device.value("name", "")).facts;
      if (facts.target.family == Family::cuda) cuda::architecture_for(facts.architecture, facts.target.architecture());
    }
  });
  for (const auto& kind : {std::pair("hip", &hip::device_count), std::pair("opencl", &opencl::device_count)}) {
    attempt([&] {
      for (int ordinal = 0; ordinal < kind.second(); ++ordinal)
        attempt([&] { report["devices"].push_back(describe(device_named(text("{}:{}", kind.first, ordinal)))); });
    });
  }
  for (const char* name : {"sim:sm_80", "sim:sm_90", "sim:gfx942"})
    report["devices"].push_back(describe(device_named(name)));
  for (const Format& format : all_formats()) report["formats"].push_back(format.name);
  for (const Target& target : all_targets()) report["targets"].push_back(target.name);
  for (const auto& [device, target, file, reason] : bundle::chosen_payloads())
    report["payloads"].push_back({{"device", device},
                                  {"target", target},
                                  {"file", file.empty() ? Json() : Json(file.string())},
                                  {"reason", reason + refusal_of(file)}});
  report["cache"] = cache_folder().value_or("").string();
  if (options.json) {
    print_json(report);
    return;
  }
  print(text("bitlathe {}\n\n{:<12}{:<13}{:<12}model\n", BITLATHE_VERSION, "device", "target", "processors"));
  for (const Json& device : report["devices"]) {
    print(text("{:<12}{:<13}{:<12}{}\n", device.value("name", ""), device.value("target", ""),
               device.value("processors", 0), device.value("model", "")));
  }
  print(text("\nformats    {}\ntargets    {}\ncache      {}\n", words(report["formats"]), words(report["targets"]),
             report.value("cache", "")));
  print(text("driver     {}\ncompiler   {}\n", report.value("cuda_driver", "no CUDA"),
             report.value("cuda_compiler", "no NVRTC")));
  for (const Json& choice : report["payloads"])
    print(text("payload    {}: {}\n", choice.value("device", ""), choice.value("reason", "")));
  for (const Json& reason : report["missing"]) print(text("missing    {}\n", reason.get<std::string>()));
}

}  // namespace bitlathe::cli
