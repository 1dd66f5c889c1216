// The weights as the step reads them, and each worker's share of their gradients.
#pragma once

#include <vector>

#include "products.h"

// The memory of a PyTorch parameter and of its gradient.
struct Parameter {
    float* values;
    float* gradient;
    int32_t rows, columns;
};

// The scratch memory of one worker thread.
struct Worker {
    int number = 0;
    bool bf16 = false;
    Buffer by_token;
    OperandBuffer left, right;
};

// Linear layers that have the same input, stacked into one matrix.
class Linear {
  public:
    int rows = 0, columns = 0;

    void bind(const Parameter* first, int count, int workers) {
        columns = first->columns;
        for (const Parameter* part = first; part < first + count; part++) {
            for (ptrdiff_t row = 0; row < part->rows; row++) {
                sources.push_back({part->values + row * columns, part->gradient + row * columns});
            }
        }
        rows = sources.size();
        shares.reset(new Share[workers]);
        share_count = workers;
    }

    const float* row(int index) const { return sources[index].values; }

    void pack(Buffer& scratch, bool bf16, bool for_backward) {
        Matrix all = (bf16 ? scratch : copy).shaped(rows, columns);
        for (int i = 0; i < rows; i++) all.read_row(i, row(i));
        packed.left(all, bf16);
        if (for_backward) packed_backward.left_transposed(all, bf16);
    }

    Matrix forward(Worker& worker, Buffer& out, const Matrix& x) const {
        return multiply(out.shaped(rows, x.columns), packed, worker.right.right(x, worker.bf16));
    }

    Matrix input_gradient(Worker& worker, Buffer& dx, const Matrix& dy) const {
        return multiply(dx.shaped(columns, dy.columns), packed_backward, worker.right.right(dy, worker.bf16));
    }

    void add_gradient(Worker& worker, const Matrix& dy, const Matrix& x) {
        Share& share = share_of(worker);
        Into into = share.written[0] ? Into::add : Into::replace;
        multiply(share.sums, worker.left.left(dy, worker.bf16), worker.right.right_transposed(x, worker.bf16), into);
        std::fill_n(share.written.get(), rows, true);
    }

    Matrix backward(Worker& worker, Buffer& dx, const Matrix& dy, const Matrix& x) {
        add_gradient(worker, dy, x);
        return input_gradient(worker, dx, dy);
    }

    // Row i of `gradient` belongs to row `ids[i]`.
    void add_rows(Worker& worker, const Matrix& gradient, const int* ids, int count) {
        Share& share = share_of(worker);
        for (int i = 0; i < count; i++) {
            for (int p = 0; p < gradient.panels(); p++) {
                Lanes& sum = share.sums.panel(p)[ids[i]];
                sum = share.written[ids[i]] ? sum + gradient.panel(p)[i] : gradient.panel(p)[i];
            }
            share.written[ids[i]] = true;
        }
    }

    // Sums the workers' gradients of rows [first, end) into PyTorch's gradient, and resets them.
    void collect(int first, int end) {
        for (int i = first; i < end; i++) {
            float* total = sources[i].gradient;
            bool any = false;
            for (Share* share = shares.get(); share < shares.get() + share_count; share++) {
                if (!share->written || !share->written[i]) continue;
                for (int at = 0; at < columns; at += LANES) {
                    Lanes own = share->sums.panel(at / LANES)[i];
                    write_lanes(total + at, any ? read_lanes(total + at, columns - at) + own : own, columns - at);
                }
                share->written[i] = false;
                any = true;
            }
            if (!any) std::fill_n(total, columns, 0.0f);
        }
    }

  private:
    struct Source {
        const float* values;
        float* gradient;
    };
    // A step touches few rows of an embedding. Knowing which saves clearing and adding the others.
    struct Share {
        Buffer sums;
        std::unique_ptr<bool[]> written;
    };

    Share& share_of(const Worker& worker) {
        Share& share = shares[worker.number];
        if (!share.written) {
            share.sums.shaped(rows, columns);
            share.written.reset(new bool[rows]());
        }
        return share;
    }

    std::vector<Source> sources;
    Buffer copy;
    OperandBuffer packed, packed_backward;
    std::unique_ptr<Share[]> shares;
    int share_count = 0;
};

// The weight of an RMSNorm. Its gradient is summed lane by lane, and across the lanes only at the end.
class NormWeight {
  public:
    const float* values = nullptr;

    void bind(const Parameter& parameter, int workers) {
        values = parameter.values;
        gradient = parameter.gradient;
        shares.shaped(parameter.rows, workers * LANES).clear();
    }

    Lanes* share_of(const Worker& worker) const { return shares.panel(worker.number); }

    void collect() {
        for (int i = 0; i < shares.rows; i++) {
            Lanes sum = 0.0f;
            for (int worker = 0; worker < shares.panels(); worker++) sum += shares.panel(worker)[i];
            gradient[i] = sum_of(sum);
        }
        shares.clear();
    }

  private:
    float* gradient = nullptr;
    Buffer shares;
};
