#include <algorithm>
#include <set>
#include <sstream>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "calibration/quantizer.hpp"
#include "checkpoints/gguf.hpp"
#include "checkpoints/model.hpp"
#include "cli/json.hpp"
#include "cli/model_output.hpp"
#include "cli/output.hpp"
#include "cli/workload.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe::cli {
namespace {

using calibration::Matrix;

constexpr double usual_bits = 4.5;
constexpr double large_share = 0.01;  // of the output, from which a tensor in floats is named

std::optional<std::int64_t> group_size_in(const QuantizeOptions& options) {
  const std::int64_t size = options.group_size.value_or(usual_group_size);
  if (options.group_size && size != 0 && size < min_group_size)
    throw value_error("--group-size is {} but must be at least {}, or 0 for one group a row", size, min_group_size);
  return size == 0 ? std::nullopt : std::optional(size);
}

std::vector<Token> tokens_in(const std::string& file) {
  std::vector<Token> tokens;
  std::string all = read_file(file, 1 << 28);
  std::istringstream words(all.erase(0, all.starts_with("\xEF\xBB\xBF") ? 3 : 0));
  for (std::string word; words >> word;) {
    const std::int64_t token = parse_integer(word).value_or(-1);
    if (token < 0 || !std::in_range<Token>(token))
      throw value_error("word {} of '{}' is no token's id; for a text, give --calibration", tokens.size() + 1, file);
    tokens.push_back(static_cast<Token>(token));
  }
  return tokens;
}

// Empty where the options ask for plain rounding.
std::optional<calibration::Recipe> recipe_for(const QuantizeOptions& options, OutputForm form) {
  calibration::Recipe recipe{.ladder = form == OutputForm::gguf ? calibration::all_ggml_types : calibration::all_widths,
                             .calibrates = options.calibrates,
                             .tokens = options.calibration_tokens,
                             .device = options.device,
                             .ignore = options.ignore,
                             .progress = show_progress};
  if (!options.device.empty()) device_named(options.device);
  if (!options.calibration_ids.empty()) recipe.document = tokens_in(options.calibration_ids);
  if (form == OutputForm::gguf && (options.group_size || !options.search))
    throw value_error("a GGUF file takes neither --group-size nor --no-search; --format names one of ggml's types");
  if (!options.has_one_format()) {
    recipe.bits = options.bits.value_or(usual_bits);
    if (!(recipe.bits >= 1 && recipe.bits <= 16))
      throw value_error("--bits is {} but must be from 1 to 16", *recipe.bits);
  } else if (form == OutputForm::gguf) {
    recipe.ladder = calibration::one_ggml_type(*options.format);
  } else {
    if (options.format && checkpoints::block_type_named(*options.format) != nullptr &&
        !options.format->ends_with("FP4"))
      throw value_error("{} is one of ggml's types, and so needs -o OUT.gguf", *options.format);
    const Format format = format_named(options.format.value_or("int4"));
    recipe.ladder = calibration::one_format(format, group_size_in(options));
    if (format.kind == Format::Kind::wide && (recipe.document || recipe.tokens))
      throw value_error("{} takes no calibration", format.name);
    if (!options.search || format.kind == Format::Kind::wide) return std::nullopt;
  }
  return recipe;
}

void round_plainly(const std::vector<Matrix>& matrices, const QuantizeOptions& options, const calibration::Keep& keep) {
  for (std::size_t done = 0; const Matrix& matrix : matrices) try {
      show_progress(done++, matrices.size());
      keep(matrix.module,
           source_of(bitlathe::quantize(matrix.open().view, options.format.value_or("int4"), group_size_in(options))));
    } catch (const Error& error) {
      throw Error(error.kind(), text("'{}' in '{}': {}", matrix.name, matrix.entry.file, error.what()));
    }
}

// What was done to each tensor.
struct Tally {
  std::map<std::string, double> bits;  // of each quantized module
  double all_bits = 0;
  double weights = 0;
  std::vector<std::string> converted;
  std::map<std::string, std::int64_t> floats;  // their bytes
};

Json report_of(const Tally& tally, const calibration::Outcome& outcome, const std::filesystem::path& file) {
  const auto size = static_cast<double>(file_size(file));
  Json report{{"output", file.string()},
              {"quantized", Json::array()},
              {"converted", tally.converted},
              {"bits", tally.all_bits / std::max(tally.weights, 1.0)},
              {"bits_by_layer", tally.bits},
              {"large_in_floats", Json::object()},
              {"bytes_after", file_size(file)},
              {"calibration_tokens", outcome.tokens},
              {"held_out_tokens", outcome.held_out_tokens},
              {"kl_divergence", outcome.divergence ? Json(*outcome.divergence) : Json()},
              {"not_calibrated_because", outcome.obstacle.empty() ? Json() : Json(outcome.obstacle)}};
  for (const auto& [module, bits] : tally.bits) report["quantized"].push_back(module);
  for (const auto& [name, bytes] : tally.floats) {
    if (static_cast<double>(bytes) >= large_share * size) report["large_in_floats"][name] = bytes;
  }
  return report;
}

void print_summary(const Json& report, const calibration::Outcome& outcome) {
  print(text("{}: {:.1f} MB, from {:.1f}\n{} layers now have {:.2f} bits a weight, and {} keep their codes\n",
             report.value("output", ""), report.value("bytes_after", 0.0) / 1e6,
             report.value("bytes_before", 0.0) / 1e6, report["quantized"].size(), report.value("bits", 0.0),
             report["converted"].size()));
  if (outcome.divergence) {
    print(text("KL divergence {:.4f} on {} held-out tokens, after calibrating on {}\n", *outcome.divergence,
               outcome.held_out_tokens, outcome.tokens));
  }
  if (!outcome.obstacle.empty()) print(text("Not calibrated, as the engine does not run it: {}\n", outcome.obstacle));
  for (const auto& [name, bytes] : report["large_in_floats"].items())
    print(text("Still in floats: {}, {:.1f} MB\n", name, bytes.get<double>() / 1e6));
}

}  // namespace

void quantize(const QuantizeOptions& options) {
  const OutputForm form = form_of_output(options.output);
  const std::optional<calibration::Recipe> recipe = recipe_for(options, form);
  const checkpoints::Audit audit(options.ignore);
  checkpoints::Checkpoint checkpoint = checkpoints::open_checkpoint(options.source, audit);
  if (form == OutputForm::gguf && !checkpoint.metadata)
    throw value_error(
        "a GGUF file is written only from a GGUF file in floats, as llama.cpp's convert_hf_to_gguf.py makes");
  std::int64_t before = 0;
  for (const auto& [name, entry] : checkpoint.entries) before += entry.stored_size();
  if (form == OutputForm::folder && checkpoint.metadata) as_model(checkpoint, audit);
  const std::vector<Matrix> matrices = calibration::chosen_matrices(
      checkpoint, {options.only, options.skip, form == OutputForm::gguf || !options.has_one_format()});
  if (matrices.empty() &&
      std::ranges::none_of(checkpoint.entries, [](const auto& pair) { return pair.second.open != nullptr; })) {
    throw value_error("'{}' has no layer to quantize: no matrix of floats that is named *.weight, and not left out",
                      options.source);
  }

  Tally tally;
  calibration::Outcome outcome;
  std::filesystem::path file;
  {
    const CleanInterrupt clean_interrupt;
    ModelOutput output(checkpoint, options.output, options.force);
    const auto keep = [&](const std::string& module, const WeightSource& weight) {
      output.add(module, weight);
      tally.bits[module] = calibration::stored_bits(weight.scheme);
      tally.weights += static_cast<double>(element_count(weight.shape));
      tally.all_bits += static_cast<double>(element_count(weight.shape)) * tally.bits[module];
    };
    recipe ? static_cast<void>(outcome = calibration::quantize(checkpoint, matrices, *recipe, keep))
           : round_plainly(matrices, options, keep);
    if (tally.bits.empty() && (options.bits || form == OutputForm::gguf)) {
      throw value_error("'{}' has no matrix of floats that suits such an output, and quantized layers keep their codes",
                        options.source);
    }
    std::set<std::string> replaced;
    for (const Matrix& matrix : matrices) {
      if (tally.bits.contains(matrix.module)) replaced.insert(matrix.name);
    }
    for (const auto& [name, entry] : checkpoint.entries) {
      if (replaced.contains(name)) continue;
      output.copy(name, entry);
      if (entry.open) tally.converted.push_back(name);
      if (!entry.open) tally.floats[name] = bytes_of(entry.array.view);
    }
    output.finish();
    file = output.file;
  }
  show_progress(1, 1);

  Json report = report_of(tally, outcome, file);
  const std::string format = options.format.value_or("int4");
  report.update({{"bytes_before", before},
                 {"format", !options.has_one_format()  ? "mixed"
                            : form == OutputForm::gguf ? format
                                                       : format_named(format).name}});
  options.json ? print_json(report) : print_summary(report, outcome);
}

}  // namespace bitlathe::cli
