#include "report/stroke_font.h"

#include <cmath>
#include <map>
#include <numbers>
#include <sstream>

namespace shardfit {
namespace {

// On a grid where a digit is 20 high and an x 14. "M x y" starts a stroke and "L x y" goes on with it.
// "A x y rx ry from to" goes on along the ellipse about (x, y), between angles in degrees; "E" starts a stroke so.
struct Glyph {
  double width;
  const char* path;
};
constexpr double kGrid = 20;
constexpr double kSpacing = 5;

const std::map<char, Glyph> kGlyphs = {
    {'a', {12, "E 6 7 6 7 0 360 M 12 14 L 12 0"}},
    {'b', {12, "E 6 7 6 7 0 360 M 0 21 L 0 0"}},
    {'c', {10.5, "E 6.2 7 6.2 7 45 315"}},
    {'d', {12, "E 6 7 6 7 0 360 M 12 21 L 12 0"}},
    {'e', {12, "M 0 7.3 A 6 7 6 7 2 320"}},
    {'f', {7, "M 2.5 0 A 6.5 17 4 4 180 75 M -0.5 14 L 7 14"}},
    {'g', {12, "E 6 7 6 7 0 360 M 12 14 A 6 -1 6 5 0 -150"}},
    {'h', {11, "M 0 21 L 0 0 E 5.5 9 5.5 5 180 0 L 11 0"}},
    {'i', {0.5, "M 0.2 14 L 0.2 0 M 0.2 20 L 0.2 19.3"}},
    {'j', {2, "M 2 14 A -1.5 -2.5 3.5 3.5 0 -90 M 2 20 L 2 19.3"}},
    {'k', {9.5, "M 0 21 L 0 0 M 9 14 L 0 5 M 3.5 8.2 L 10 0"}},
    {'l', {0.5, "M 0.2 21 L 0.2 0"}},
    {'m', {18, "M 0 14 L 0 0 E 4.5 9.5 4.5 4.5 180 0 L 9 0 E 13.5 9.5 4.5 4.5 180 0 L 18 0"}},
    {'n', {11, "M 0 14 L 0 0 E 5.5 9 5.5 5 180 0 L 11 0"}},
    {'o', {12.4, "E 6.2 7 6.2 7 0 360"}},
    {'p', {12, "E 6 7 6 7 0 360 M 0 14 L 0 -6"}},
    {'q', {12, "E 6 7 6 7 0 360 M 12 14 L 12 -6"}},
    {'r', {5.8, "M 0 14 L 0 0 E 5.5 8.5 5.5 5.5 180 78"}},
    {'s', {10, "E 5 10.5 4.6 3.5 25 245 A 5 3.5 5 3.5 65 -160"}},
    {'t', {7, "M 2.5 18.5 A 6 3.5 3.5 3.5 180 290 M -0.5 14 L 7 14"}},
    {'u', {11, "M 0 14 A 5.5 5 5.5 5 180 360 M 11 14 L 11 0"}},
    {'v', {10, "M -0.7 14 L 5 0 L 10.7 14"}},
    {'w', {17, "M -0.5 14 L 4 0 L 8.5 14 L 13 0 L 17.5 14"}},
    {'x', {10, "M 0 14 L 10 0 M 10 14 L 0 0"}},
    {'y', {10, "M -0.7 14 L 5 0 M 10.7 14 L 3 -5 L 0.5 -6"}},
    {'z', {10, "M 0 14 L 10 14 L 0 0 L 10 0"}},
    {'0', {12, "E 6 13 6 7 0 180 A 6 7 6 7 180 360 L 12 13"}},
    {'1', {10, "M 1.5 16 L 7 20 L 7 0"}},
    {'2', {12, "E 6 14.7 5.5 5.3 165 -38 L 0.5 0 L 12 0"}},
    {'3', {12, "E 5.8 15.3 5.2 4.7 155 -95 A 6 5.3 6 5.3 95 -160"}},
    {'4', {12, "M 9.5 0 L 9.5 20 L -0.5 5.5 L 13 5.5"}},
    {'5', {12, "M 11 20 L 2 20 A 5.8 6.4 6.2 6.4 138 -155"}},
    {'6', {12, "E 6 6.3 6 6.3 180 540 A 7 10 7 10 180 60"}},
    {'7', {12, "M 0 20 L 12 20 L 3.5 0"}},
    {'8', {12, "E 6 15.3 5.2 4.7 0 360 E 6 5.3 6 5.3 0 360"}},
    {'9', {12, "E 6 13.7 6 6.3 0 360 A 5 10 7 10 0 -120"}},
    {'.', {0.8, "E 0.4 0.4 0.4 0.4 0 360"}},
    {',', {1, "M 1 1 L -0.3 -3.5"}},
    {':', {0.8, "E 0.4 0.4 0.4 0.4 0 360 E 0.4 13 0.4 0.4 0 360"}},
    {'-', {7, "M 0 8 L 7 8"}},
    {'+', {11, "M 0 8 L 11 8 M 5.5 2.5 L 5.5 13.5"}},
    {'_', {9, "M -1 -3 L 10 -3"}},
    {'/', {7, "M 0 -2 L 7 21"}},
    {' ', {4, ""}}};

void trace(const Glyph& glyph, double left, std::vector<std::vector<Position>>& strokes) {
  std::istringstream path(glyph.path);
  const auto next = [&path] {
    double number = 0;
    path >> number;
    return number;
  };
  const auto add = [&](double x, double y) { strokes.back().push_back({(left + x) / kGrid, y / kGrid}); };
  for (char command = 0; path >> command;) {
    if (command == 'M' || command == 'E') strokes.emplace_back();
    const Position at{next(), next()};
    if (command == 'M' || command == 'L') {
      add(at.x, at.y);
      continue;
    }
    const Position radius{next(), next()};
    const double from = next();
    const double to = next();
    const int pieces = static_cast<int>(std::ceil(std::abs(to - from) / 20));
    for (int piece = 0; piece <= pieces; ++piece) {
      const double angle = (from + (to - from) * piece / pieces) * std::numbers::pi / 180;
      add(at.x + radius.x * std::cos(angle), at.y + radius.y * std::sin(angle));
    }
  }
}

}  // namespace

Lettering letter(std::string_view text) {
  Lettering lettering;
  double left = 0;
  for (const char character : text) {
    const Glyph& glyph = kGlyphs.at(kGlyphs.contains(character) ? character : ' ');
    trace(glyph, left, lettering.strokes);
    lettering.width = (left + glyph.width) / kGrid;
    left += glyph.width + kSpacing;
  }
  return lettering;
}

}  // namespace shardfit
