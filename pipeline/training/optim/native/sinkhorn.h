// Sinkhorn momentum for a table with a sparse gradient. `sinkhorn.py` is the definition.
#pragma once

#include <algorithm>
#include <vector>

#include "matrix.h"
#include "threads.h"

// `__init__.py` mirrors it.
struct Table {
    float *weights, *momentum, *decays, *norms;
    const int64_t* read_rows;  // In rising order.
    float* gradient;           // Of those rows. It is overwritten with their Nesterov momentum.
    int32_t rows, columns, read_count, passes;
    float beta, threshold, eps, rate;
};

// A row whose update is `factor` times `source`, before the columns are scaled.
struct Moving {
    const float* source;
    int32_t row;
    float size, factor;
};

// Updates the momenta of some rows. Lists those with any momentum, and returns the sum of their updates' norms.
static double update_momenta(std::vector<Moving>& rows, const Table table, int first, int end) {
    const int64_t *last = table.read_rows + table.read_count, *read = std::lower_bound(table.read_rows, last, first);
    double total = 0;
    rows.clear();
    for (int row = first; row < end; row++) {
        float* momentum = table.momentum + int64_t(row) * table.columns;
        float decay = table.decays[row] * table.beta;
        decay = table.decays[row] = decay < 1e-20f ? 0 : decay;
        Moving own = {momentum, row, table.beta * decay * table.norms[row], table.beta * decay};
        if (read < last && *read == row) {
            float* gradient = table.gradient + (read++ - table.read_rows) * table.columns;
            Lanes fresh_squares = 0.0f, squares = 0.0f;
            for (int i = 0, left = table.columns; left > 0; i += LANES, left -= LANES) {
                Lanes given = read_lanes(gradient + i, left);
                Lanes fresh = read_lanes(momentum + i, left) * decay + given * (1 - table.beta);
                Lanes nesterov = fresh + (given - fresh) * (1 - table.beta);
                write_lanes(momentum + i, fresh, left);
                write_lanes(gradient + i, nesterov, left);
                fresh_squares += fresh * fresh;
                squares += nesterov * nesterov;
            }
            table.decays[row] = 1;
            table.norms[row] = __builtin_sqrtf(sum_of(fresh_squares));
            own = {gradient, row, __builtin_sqrtf(sum_of(squares)), 1};
        }
        if (own.size) rows.push_back(own);
        total += own.size;
    }
    return total;
}

// Scales each row to unit length. Then it adds up the squares of each column, or without `squares` moves the weights.
static void normalise_rows(std::vector<Moving>& rows, const Table table, const Lanes* scales, Lanes* squares) {
    for (Moving& own : rows) {
        auto scaled = [&](int i) {
            return read_lanes(own.source + i, table.columns - i) * scales[i / LANES] * own.factor;
        };
        Lanes sum = 0.0f;
        for (int i = 0; i < table.columns; i += LANES) sum += scaled(i) * scaled(i);
        own.factor /= __builtin_sqrtf(sum_of(sum)) + table.eps;
        float* weights = table.weights + int64_t(own.row) * table.columns;
        for (int i = 0, left = table.columns; left > 0; i += LANES, left -= LANES) {
            if (squares) squares[i / LANES] += scaled(i) * scaled(i);
            if (!squares) write_lanes(weights + i, read_lanes(weights + i, left) - scaled(i) * table.rate, left);
        }
    }
}

EXPORTED Status sinkhorn_step(int threads, const Table* given) {
    constexpr int PARTS = 16;  // Their number is fixed, and so is the order of summation.
    const Table& table = *given;
    Team team{threads};
    return guarded([&] {
        static thread_local std::vector<Moving> kept[PARTS];
        std::vector<Moving>* parts = kept;
        double totals[PARTS], total = 0, count = 0;
        team.each(PARTS, [&](int part) {
            int64_t rows = table.rows;
            totals[part] = update_momenta(parts[part], table, rows * part / PARTS, rows * (part + 1) / PARTS);
        });
        for (int part = 0; part < PARTS; part++) {
            total += totals[part];
            count += parts[part].size();
        }
        auto stays = [least = table.threshold * total / std::max(1.0, count)](Moving& own) {
            return own.size <= least;
        };
        int panels = panels_for(table.columns);
        std::vector<Lanes> scales(panels, 1.0f), squares;
        for (int pass = 0; pass < table.passes; pass += 2) {
            squares.assign(PARTS * panels, 0.0f);
            team.each(PARTS, [&](int part) {
                std::vector<Moving>& rows = parts[part];
                if (!pass) rows.erase(std::remove_if(rows.begin(), rows.end(), stays), rows.end());
                normalise_rows(rows, table, scales.data(), pass + 1 < table.passes ? &squares[part * panels] : nullptr);
            });
            for (int p = 0; p < panels; p++) {
                for (int part = 1; part < PARTS; part++) squares[p] += squares[part * panels + p];
                scales[p] = where_at_most(squares[p], 0.0f, 0.0f, scales[p] / (sqrt_of(squares[p]) + table.eps));
            }
        }
    });
}
