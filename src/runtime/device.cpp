#include "runtime/device.hpp"

#include <pthread.h>
#include <sys/utsname.h>

#include <chrono>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/hash.hpp"
#include "base/support/integers.hpp"
#include "compiler/codegen/codegen.hpp"
#include "runtime/backends/cpu/cpu.hpp"
#include "runtime/backends/cuda/cuda.hpp"
#include "runtime/backends/hip/hip.hpp"
#include "runtime/backends/opencl/opencl.hpp"
#include "runtime/backends/sim/sim.hpp"
#include "runtime/backends/sycl/sycl.hpp"
#include "runtime/bundle/measurements.hpp"
#include "runtime/bundle/registry.hpp"

namespace bitlathe {
namespace {

class LaunchesInTurn final : public KernelGraph {
 public:
  explicit LaunchesInTurn(std::span<BoundLaunch* const> launches) {
    for (const BoundLaunch* launch : launches) launches_.push_back(*launch);
  }

  void update(std::size_t node, BoundLaunch& launch) override { launches_[node] = launch; }

  void start(Stream stream) override {
    for (BoundLaunch& launch : launches_) launch.executable->start(launch, stream);
  }

 private:
  std::vector<BoundLaunch> launches_;
};

std::unique_ptr<Device> open_device(const std::string& name) {
  if (name == "cpu") return cpu::open();
  if (name.starts_with("sim:")) return sim::open(name);
  if (name == "sycl") return sycl::open();
  const std::string kind = name.substr(0, name.find(':'));
  if (const auto ordinal = parse_integer(name.substr(name.find(':') + 1));
      ordinal && name == text("{}:{}", kind, *ordinal)) {
    if (kind == "cuda") return cuda::open(*ordinal);
    if (kind == "hip") return hip::open(*ordinal);
    if (kind == "opencl") return opencl::open(*ordinal);
  }
  throw value_error(
      "there is no device '{}'; the devices are cpu, cuda, hip and opencl, each but the first also with :N, sycl, and "
      "simulators such as sim:sm_90 and sim:gfx942",
      name);
}

// Never destroyed: weights may outlive any static, and at exit a driver may be gone already.
std::map<std::string, std::unique_ptr<Device>>& all_devices() {
  static auto& devices = *new std::map<std::string, std::unique_ptr<Device>>;
  return devices;
}

}  // namespace

std::unique_lock<std::mutex> lock_registries() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return std::unique_lock(mutex);
}

Device::KeyedBinary Device::binary_for(const ir::Kernel& kernel) {
  if (facts.target.simulated) return {};
  utsname host{};
  uname(&host);
  const std::string source = codegen::source(kernel, facts.target);
  const std::string key = hash(text("{} {} {}\n{}", &host.machine[0], facts.model, facts.target.name, source));
  if (const auto lock = lock_registries(); offered_.contains(key)) return {key, offered_[key]};
  return {key, compile_source(source)};
}

void Device::offer(KeyedBinary binary) {
  if (!bundle::trusted_keys().empty()) return log("a saved model's kernel is skipped, as nobody has signed it");
  const auto lock = lock_registries();
  offered_[binary.key] = std::move(binary.code);
}

// A binary is taken only if it was made from the very text that this release generates.
std::unique_ptr<Executable> Device::from_bundles(const Request& request, std::string& failures) {
  std::map<const Target*, std::pair<ir::Kernel, std::string>> texts;
  for (const auto& [file, entry, built] : bundle::offers(facts, request)) try {
      if (!texts.contains(built)) {
        ir::Kernel kernel = request.lowered(bundle::as_run(*built, facts));
        const std::string source = bundle::digest(codegen::source(kernel, *built));
        texts[built] = {std::move(kernel), source};
      }
      const auto& [kernel, source] = texts[built];
      if (source != entry->source) continue;
      check_fits(kernel);
      const std::string code = file->blob(entry->code);
      const std::string form = text("{} {}", entry->is_portable ? "portable" : "native", built->name);
      bundle::measure(code, form, kernel.name);
      log(text("{}: {} code from {}", kernel.name, form, file->name()));
      return install(kernel, code);
    } catch (const Error& error) {
      log(error.what());
      failures += text("\nthe code for {} in {} failed: {}", built->name, file->name(), error.what());
    }
  return nullptr;
}

std::unique_ptr<Executable> Device::load(const Request& request) {
  std::string failures;
  if (std::unique_ptr<Executable> found = from_bundles(request, failures)) return found;
  ir::Kernel kernel =
      request.lowered(request.target != nullptr ? bundle::as_run(*request.target, facts) : facts.target);
  check_fits(kernel);
  std::string code;
  try {
    code = binary_for(kernel).code;
  } catch (const Error& error) {
    const std::string stock = bundle::inventory();
    if (error.kind() != ErrorKind::system || stock.empty()) throw;
    throw system_error("no bundle has the kernel {} {} for {}, which is {} ({}), and {}\n{}{}", kernel.name,
                       lang::to_string(request.constants), facts.name, facts.target.name, facts.model, error.what(),
                       stock, failures);
  }
  bundle::measure(code, "compiled " + facts.target.name, kernel.name);
  return install(std::move(kernel), code);
}

std::unique_ptr<KernelGraph> Device::graph_of(std::span<BoundLaunch* const> launches) {
  return std::make_unique<LaunchesInTurn>(launches);
}

const Executable& Device::executable(const Request& request) {
  const std::string key = request.key();
  std::unique_lock lock = lock_registries();
  if (const auto found = executables_.find(key); found != executables_.end()) return *found->second;
  lock.unlock();  // threads may compile side by side
  std::unique_ptr<Executable> loaded = load(request);
  lock.lock();
  return *executables_.try_emplace(key, std::move(loaded)).first->second;
}

void* Device::constant(std::span<const std::byte> table) {
  std::unique_lock lock = lock_registries();
  if (const auto found = constants_.find(table.data()); found != constants_.end()) return found->second.get();
  lock.unlock();
  const Buffer copy = allocate(std::ssize(table));
  upload(copy.get(), table.data(), std::ssize(table), thread_stream());
  lock.lock();
  return constants_.try_emplace(table.data(), copy).first->second.get();
}

Device& device_named(std::string_view name) {
  auto& devices = all_devices();
  std::string wanted = normalized(name);
  if (wanted == "cuda" || wanted == "hip" || wanted == "opencl") wanted += ":0";
  const std::unique_lock lock = lock_registries();
  const auto found = devices.find(wanted);
  return *(found != devices.end() ? found : devices.emplace(wanted, open_device(wanted)).first)->second;
}

const Device::Facts& usual_facts(const Target& target) {
  static std::map<std::string, Device::Facts> all;
  const auto lock = lock_registries();
  const Device::Facts facts{target.name, "cpu", "", target.architecture(), target, usual_processors(target)};
  return all.try_emplace(target.name, facts).first->second;
}

}  // namespace bitlathe
