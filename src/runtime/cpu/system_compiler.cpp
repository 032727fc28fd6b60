// Users' own kernels go through the C++ compiler that CXX names. The library's need none.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <sstream>
#include <system_error>

#include "runtime/cache.hpp"
#include "runtime/cpu/cpu.hpp"
#include "support/environment.hpp"
#include "support/error.hpp"
#include "support/files.hpp"

namespace bitlathe::cpu {
namespace {

constexpr std::size_t largest_output = 256 << 20;

// Runs the compiler, with no shell, and returns what it printed.
std::string run_compiler(const std::vector<std::string>& options) {
  std::istringstream command(environment("CXX").value_or("c++"));
  std::vector<std::string> words{std::istream_iterator<std::string>(command), {}};
  words.insert(words.end(), options.begin(), options.end());
  std::vector<char*> argv(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();

  const TemporaryFolder folder;
  const std::filesystem::path printed = folder.path() / "printed";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, printed.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int failure = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    throw system_error(
        "a new kernel needs a C++ compiler to run on the CPU, but '{}' cannot be started: {}; "
        "set CXX to GCC or Clang",
        words[0], std::generic_category().message(failure));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  std::string output = read_file(printed, largest_output);
  if (status != 0) throw Error(ErrorKind::compile, text("{} failed:\n{}", words[0], output));
  return output;
}

}  // namespace

std::string compile(const std::string& source, const Target& target) {
  std::vector<std::string> options{"-std=c++17",
                                   "-O2",
                                   "-ftree-vectorize",
                                   "-fno-trapping-math",
                                   "-ffp-contract=off",
                                   "-fwrapv",
                                   "-fno-strict-aliasing",
                                   "-w",
                                   "-fPIC",
                                   "-shared"};
  options.insert(options.end(), target.flags.begin(), target.flags.end());
  return cached(text("{}\n{}\n{}", run_compiler({"-v"}), join(options, " "), source), [&] {
    const TemporaryFolder folder;
    write_file_atomically(folder.path() / "kernel.cpp", source);
    options.insert(options.end(), {folder.path() / "kernel.cpp", "-o", folder.path() / "kernel.so"});
    run_compiler(options);
    return read_file(folder.path() / "kernel.so", largest_output);
  });
}

}  // namespace bitlathe::cpu
