#include <CLI/CLI.hpp>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "base/types/dtype.hpp"
#include "bundling/create.hpp"
#include "bundling/stored.hpp"
#include "cli/json.hpp"
#include "cli/output.hpp"
#include "cli/workload.hpp"
#include "ops/matmul/matmul.hpp"
#include "runtime/bundle/measurements.hpp"

namespace bitlathe::cli {
namespace {

struct BundleOptions {
  bundle::Order order;
  std::optional<std::int64_t> group_size;
  std::vector<std::string> dtypes;
  std::string out_dtype;
  std::string activations;
  std::vector<std::string> constants;
  std::vector<std::string> extents;
  std::vector<std::filesystem::path> bundles;
  std::vector<std::filesystem::path> keys;
  std::filesystem::path file;
  std::filesystem::path output;
  bool force = false;
  bool json = false;
};

DType dtype_named(const std::string& name) {
  const std::optional<DType> dtype = find_dtype(normalized(name));
  if (!dtype) throw value_error("the dtype is '{}' but must be float16, bfloat16, float32, int8 or e4m3", name);
  return *dtype;
}

void describe_bundle(const bundle::File& file, bool as_json) {
  const bundle::Contents& contents = file.contents();
  Json report{{"file", file.name()},
              {"version", 1},
              {"signers", Json::array()},
              {"targets", contents.targets()},
              {"own_kernels", names_in(contents, "kernel")},
              {"models", names_in(contents, "model")},
              {"kernels", Json::array()},
              {"choices", contents.choices},
              {"files", contents.files}};
  for (const bundle::PublicKey& key : file.signers()) report["signers"].push_back(bundle::hexadecimal(key));
  std::map<std::tuple<std::string, bool, std::string>, int> counts;
  for (const bundle::Entry& entry : contents.kernels) {
    ++counts[{entry.target, entry.is_portable, entry.name}];
    report["kernels"].push_back({{"target", entry.target},
                                 {"form", entry.is_portable ? "portable" : "native"},
                                 {"name", entry.name},
                                 {"digest", entry.code}});
  }
  if (as_json) return print_json(report);
  print(text("{:<13}{:<10}{:>6}  kernel\n", "target", "form", "count"));
  for (const auto& [kind, count] : counts) {
    const auto& [target, is_portable, name] = kind;
    print(text("{:<13}{:<10}{:>6}  {}\n", printable(target), is_portable ? "portable" : "native", count,
               printable(name)));
  }
  const auto line = [&](const char* label, const char* list) {
    const std::string names = join(report[list], " ", [](const Json& name) { return printable(name); });
    return text("{:<13}{}\n", label, names.empty() ? "none" : names);
  };
  print(text("\n{}{}{:<13}{}\n{}", line("own kernels", "own_kernels"), line("models", "models"), "choices",
             contents.choices.size(), line("signed by", "signers")));
}

void write_bundle(const BundleOptions& options, const std::string& bytes) {
  write_file_atomically(options.output, bytes);
  describe_bundle(bundle::File(options.output, bytes), options.json);
}

void check_bundle_output(const BundleOptions& options, std::span<const std::filesystem::path> sources = {}) {
  check_output(options.output, {"a bundle", bundle::is_bundle}, options.force, sources);
}

void create_bundle(BundleOptions& options) {
  bundle::Order& order = options.order;
  check_bundle_output(options, std::vector<std::filesystem::path>(order.sources.begin(), order.sources.end()));
  if (options.group_size) order.group_size = options.group_size == 0 ? std::nullopt : options.group_size;
  std::ranges::transform(options.dtypes, std::back_inserter(order.dtypes), dtype_named);
  if (!options.out_dtype.empty()) order.calls.out_dtype = dtype_named(options.out_dtype);
  if (!options.activations.empty()) order.calls.activations = activations_named(options.activations);
  order.constants = constants_of(options.constants);
  for (const std::string& extents : options.extents) order.extents.push_back(CLI::detail::split(extents, ','));
  const FilesRead sources;  // with those that they lead to, such as shards, imports and external data
  const std::string bytes = bundle::create(order, show_progress).bytes();
  check_bundle_output(options, sources.paths());
  write_bundle(options, bytes);
}

void merge_bundles(BundleOptions& options) {
  check_bundle_output(options);
  bundle::Draft draft;
  for (const std::filesystem::path& path : options.bundles) {
    const bundle::File file(path, bundle::trusted_keys());
    if (!file.signers().empty()) warn(text("the signatures of '{}' do not carry over", file.name()));
    draft.add(file);
  }
  write_bundle(options, draft.bytes());
}

void inspect_bundle(BundleOptions& options) { describe_bundle(bundle::File(options.file), options.json); }

void make_keys(BundleOptions& options) {
  const std::string key = bundle::hexadecimal(bundle::make_keys(options.output));
  const std::string path = options.output.string();
  if (options.json) return print_json({{"secret", path}, {"public", path + ".pub"}, {"key", key}});
  print(text("Keep {0} secret, and hand out {0}.pub, which is {1}\n", printable(path), key));
}

void sign_bundle(BundleOptions& options) {
  if (options.output.empty()) options.output = options.file;
  check_bundle_output(options, options.keys);
  write_bundle(options, bundle::File(options.file).signed_by(options.keys[0]));
}

void verify_bundle(BundleOptions& options) {
  const bundle::File file(options.file, bundle::read_public_keys(options.keys));
  if (options.json) return describe_bundle(file, true);
  print(text("{} is whole, and signed by a trusted key\n", printable(file.name())));
}

void replay_log(BundleOptions& options) {
  const auto [aggregate, entries] = bundle::replay(options.file);
  std::set<std::string> known;
  for (const std::filesystem::path& path : options.bundles) {
    const bundle::File file(path, bundle::trusted_keys());
    for (const bundle::Entry& entry : file.contents().kernels) known.insert(entry.code);
  }
  for (const std::string& entry : entries) {
    if (!options.bundles.empty() && !known.contains(entry.substr(0, entry.find(' '))))
      throw value_error("a kernel was loaded that is in none of these bundles: {}", printable(entry));
  }
  if (options.json) return print_json({{"aggregate", aggregate}, {"kernels", entries.size()}});
  print(text("{} kernels, with the aggregate {}\n", entries.size(), aggregate));
}

void add_creation(CLI::App& command, BundleOptions& options) {
  bundle::Order& order = options.order;
  const auto list = [&](const char* name, auto& values, const char* description) {
    return command.add_option(name, values, description)->allow_extra_args(false);
  };
  command
      .add_option("sources", order.sources, "FORMAT:NxK, FORMAT:ExNxK, a checkpoint, a kernel file or an .onnx file")
      ->required();
  list("--target", order.targets, "Such as cuda:sm_90; give it once for each")->required()->delimiter(',');
  list("--dtype", options.dtypes, "The types of x [float16 and bfloat16], or a model's [float32]")->delimiter(',');
  command.add_option("--group-size", options.group_size,
                     "Columns for each scale; 0 is a whole row [128, or the format's own]");
  command.add_option("--max-m", order.max_m, "The most rows of x")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  command.add_option("--activations", options.activations, "As in bl.matmul");
  command.add_option("--out-dtype", options.out_dtype, "As in bl.matmul");
  command.add_flag("--batch-invariant", order.calls.batch_invariant, "As in bl.matmul");
  command.add_option("--activation", order.calls.activation, "As in bl.matmul");
  command.add_flag("--gated", order.calls.gated, "As in bl.matmul");
  command.add_flag("--residual", order.calls.residual, "For calls with a residual of the result's type");
  command.add_option("--tuning", order.tuning, "A table from `bitlathe tune`, whose plans are taken");
  add_ignore(command, order.ignore);
  list("-D,--define", options.constants, "A kernel's constant, such as BM=128 or x.dtype=float16");
  command.add_option("--weights", order.weights, "A format to round a model's matrices to");
  list("--dim", options.extents, "One set of a model's open dimensions, such as batch=8,tokens=128 [all 1]");
}

}  // namespace

void add_bundle_command(CLI::App& app) {
  CLI::App* parent =
      app.add_subcommand("bundle", "Make, sign and check files of compiled kernels")->require_subcommand(1);
  const auto options = std::make_shared<BundleOptions>();
  const auto command = [&](const char* name, const char* description, void (*action)(BundleOptions&)) {
    CLI::App* added = parent->add_subcommand(name, description);
    added->add_flag("--json", options->json, "Print JSON for programs");
    return added->callback([options, action] { action(*options); });
  };
  const auto on_file = [&](CLI::App* added, const char* description = "A bundle") {
    added->add_option("file", options->file, description)->required();
    return added;
  };
  const auto output = [&](CLI::App* added, const char* description) {
    if (added->get_name() != "keygen") add_force(*added, options->force);  // a key is never replaced
    return added->add_option("-o,--output", options->output, description);
  };

  CLI::App* added = command("create", "Compile for some targets; no device is needed", create_bundle);
  add_creation(*added, *options);
  output(added, "The bundle to write")->required();

  added = command("merge", "Join bundles into one, which is unsigned", merge_bundles);
  added->add_option("bundles", options->bundles, "The bundles")->required();
  output(added, "The bundle to write")->required();

  on_file(command("inspect", "Check a bundle's hashes, and list what it holds", inspect_bundle));
  output(command("keygen", "Make a pair of keys", make_keys), "The secret key's file; the public one's has .pub added")
      ->required();

  added = on_file(command("sign", "Add a signature", sign_bundle));
  added->add_option("--key", options->keys, "A secret key")->required()->expected(1)->allow_extra_args(false);
  output(added, "Where to write it [in its place]");

  added = on_file(command("verify", "Check that a bundle is whole, and who signed it", verify_bundle));
  added->add_option("--key", options->keys, "A public key; of several, one must have signed")
      ->required()
      ->allow_extra_args(false);

  added = on_file(command("replay", "Work out a measurement log's aggregate", replay_log), "The log");
  added->add_option("--bundle", options->bundles, "Fail if a kernel is in none of these")->allow_extra_args(false);
}

}  // namespace bitlathe::cli
