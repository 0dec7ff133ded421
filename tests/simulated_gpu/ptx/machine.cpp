// Runs one launch: a block at a time, and in a block one warp at a time, from barrier to barrier.
// build.py includes machine.h before this.
#include <map>
#include <numeric>
#include <random>
#include <tuple>

// ---- Global memory is asked for a region at a time, when a kernel first touches it.
static Find find_region;
static std::map<u64, Region *> regions;  // by their ends
Region *region_at(u64 address) {
  auto known = regions.upper_bound(address);
  if (known != regions.end() && known->second->start <= address) return known->second;
  Region *found = find_region(address);
  if (!found) fail("memory is freed, pageable or out of bounds");
  return regions[found->end] = found;
}

// ---- The model of time. Between two branches or barriers the schedule is taken to be perfect:
// it lasts as long as its longest chain of operands, or as its busiest pipe.
static void settle(Warp &w, int sharing, Tally &tally) {
  s64 busiest = *std::max_element(w.busy, w.busy + PIPES);
  w.latest = w.fence = max(w.latest, w.fence + busiest * sharing);
  for (int p = 0; p < PIPES; p++) tally.busy[p] += w.busy[p], w.busy[p] = 0;
}
static void account(Warp &w, const Instruction &I, u32 lanes) {
  s64 at = I.guard ? max(w.fence, w.ready[I.guard]) : w.fence;
  if (lanes)
    for (int i = I.outputs; i < I.count; i++) at = max(at, w.ready[I.at[i]]);
  if (I.cost) {
    w.latest = max(w.latest, at), w.busy[ISSUE]++;
    if (I.pipe != ISSUE && lanes) w.busy[I.pipe] += I.cost * wavefronts;
  }
  if (lanes)
    for (int i = 0; i < I.outputs; i++) w.ready[I.at[i]] = at + I.latency + w.extra;
}

// Runs a warp to its next barrier. Lanes that part at a branch meet at the next collective.
static void run(Warp &w, const Instruction *code, int sharing, Tally &tally, s64 *profile) {
  vector<std::pair<u32, int>> pending;
  u32 active = w.lanes, parked = 0;
  for (int parked_at = -1;;) {
    if (!active && pending.size()) std::tie(active, w.pc) = pending.back(), pending.pop_back();
    if (!active) std::swap(active, parked), w.pc = parked_at;
    if (!active) return;
    const Instruction &I = code[pc_now = w.pc++];
    if ((I.kind == COLLECTIVE || I.kind == BARRIER) && active != w.lanes) {
      if (parked && parked_at != pc_now) fail("lanes wait at different collectives");
      parked |= active, parked_at = pc_now, active = 0;
      continue;
    }
    u32 lanes = active;
    if (I.guard)
      for (int l = 0; l < 32; l++) lanes &= ~(u32((w.r[I.guard][l] & 1) == u32(I.negated)) << l);
    w.extra = 0, wavefronts = 1;
    if (lanes) ops[I.op](w, I, lanes);
    account(w, I, lanes);
    if (++tally.instructions > 1 << 28) fail("a block does not end");
    if (I.kind < BARRIER) continue;
    s64 before = w.fence;
    settle(w, sharing, tally);
    w.latest = w.fence += I.latency;
    if (!w.id) profile[pc_now] += w.fence - before;
    if (I.kind == BARRIER) return;
    if (I.kind == EXIT)
      w.lanes &= ~lanes, active &= ~lanes;
    else if (lanes == active)
      w.pc = R(0)[0];
    else if (lanes)
      pending.push_back({lanes, R(0)[0]}), active &= ~lanes;
  }
}

// `order` is 0 for forward, 1 for backward, and otherwise the seed of `random`.
static vector<int> arranged(int count, int order, std::mt19937 &random) {
  vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  if (order == 1) std::reverse(all.begin(), all.end());
  if (order > 1) std::shuffle(all.begin(), all.end(), random);
  return all;
}

static void run_block(vector<Warp> &warps, const Instruction *code, int order, std::mt19937 &random,
                      Tally &tally, s64 *profile) {
  int count = warps.size();
  s64 began = warps[0].fence;
  bus_bytes = 0;
  for (block_start = ++interval;; interval++, tally.barriers++) {
    for (int i : arranged(count, order, random))
      run(warps[i], code, (count + 3) / 4, tally, profile);
    s64 met = 0;
    for (Warp &w : warps) {
      if (!w.lanes != !warps[0].lanes || (w.lanes && w.pc != warps[0].pc))
        fail("warps wait at different barriers");
      met = max(met, w.fence);
    }
    for (Warp &w : warps) w.latest = w.fence = met;
    tally.cycles = met - began, tally.bus_bytes = bus_bytes;
    if (!warps[0].lanes) return;
  }
}

// Returns what went wrong, if anything, at the instruction `*where`. Registers 1 to 7 are %tid.x,
// %ctaid.xyz and %nctaid.xyz.
extern "C" const char *launch(const Instruction *code, const Op *functions, int registers,
                              const u64 *initial, const int *grid, int warp_count, int shared_size,
                              Find find, int order, Tally *tallies, s32 *found, s64 *profile,
                              int *where) {
  const s64 BLOCK_CYCLES = s64(1) << 40;  // apart, so that `ready` needs no clearing between blocks
  static vector<u64> file;
  static Region nowhere;
  size_t all_registers = size_t(warp_count) * registers;
  vector<s64> ready(all_registers);
  vector<Seen> shared_seen(shared_size);
  file.resize(max(file.size(), 32 * all_registers));
  for (size_t i = 0; i < all_registers; i++) std::fill_n(&file[32 * i], 32, initial[i % registers]);
  shared = {0, u64(shared_size), shared_bytes, shared_seen.data()};
  regions.clear();
  recent = &nowhere, find_region = find, ops = functions, races = found, interval = 0;
  std::mt19937 random(order);
  s64 now = 0;
  try {
    for (int block : arranged(grid[0] * grid[1] * grid[2], order, random)) {
      int x = block % grid[0], y = block / grid[0] % grid[1], z = block / grid[0] / grid[1];
      int special[] = {x, y, z, grid[0], grid[1], grid[2]};
      vector<Warp> warps(warp_count);
      now += BLOCK_CYCLES;
      for (int i = 0; i < warp_count; i++) {
        Warp &w = warps[i];
        w.r = reinterpret_cast<u64(*)[32]>(&file[size_t(i) * registers * 32]);
        w.ready = &ready[size_t(i) * registers];
        w.id = i, w.lanes = ~0u, w.fence = w.latest = now;
        std::iota(w.r[1], w.r[1] + 32, 32 * i);
        for (int s = 0; s < 6; s++) std::fill_n(w.r[2 + s], 32, special[s]);
      }
      memset(shared_bytes, 0xff, shared_size);
      run_block(warps, code, order, random, tallies[block], profile);
    }
  } catch (Fault &caught) {
    *where = caught.pc;
    return caught.what;
  }
  return nullptr;
}
